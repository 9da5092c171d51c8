"""The kernelspec's command, for editors that run it directly and know nothing of provisioners.

It starts the same sandbox and stands in for the kernel's process: it passes on interrupts, and exits
when the kernel does. The gateway itself listens on the editor's ports.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec

from .api.kernels import ConnectionInfo
from .client import SandboxedKernel, read_config
from .errors import SandboxError, unsupported_system


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sandbox_kernel.launcher", allow_abbrev=False)
    parser.add_argument("-f", "--f", dest="connection_file", required=True, help="the editor's connection file")
    parser.add_argument("--kernelspec", help="the kernel.json that names the profile; the default profile without it")
    options, for_kernel = parser.parse_known_args()
    try:
        if refusal := unsupported_system():
            raise refusal
        return asyncio.run(_run(options.connection_file, options.kernelspec, for_kernel))
    except SandboxError as error:
        print(f"The sandboxed kernel did not start. {error}", file=sys.stderr)
        return 1
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM


async def _run(connection_file: str, kernelspec: str | None, arguments: list[str]) -> int:
    parent = os.getppid()
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    interrupted = asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    kernel = SandboxedKernel(
        read_config(_config(kernelspec), kernelspec or "the kernelspec"),
        Path(connection_file).stem.removeprefix("kernel-"),
        _say,
        _say,
    )
    try:
        await kernel.start(_sockets(connection_file), os.getcwd(), os.environ, arguments)
        interrupted.clear()
        # A client that asks for it by this variable expects its kernels to end with it.
        while (code := kernel.poll()) is None and ("JPY_PARENT_PID" not in os.environ or os.getppid() == parent):
            try:
                await asyncio.wait_for(interrupted.wait(), 0.1)
            except TimeoutError:
                continue
            interrupted.clear()
            await kernel.signal(signal.SIGINT)
    finally:
        await kernel.close()
    return 1 if code is None else code if code >= 0 else 128 - code


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _sockets(path: str) -> ConnectionInfo:
    try:
        sockets = msgspec.json.decode(Path(path).read_bytes(), type=ConnectionInfo)
    except (OSError, msgspec.DecodeError) as error:
        raise SandboxError(
            "bad_connection",
            f"The connection file {path} cannot be used: {error}.",
            "Have the editor write it first.",
        ) from None
    if sockets.transport == "ipc":
        sockets.ip = os.path.abspath(sockets.ip)
    elif sockets.ip == "localhost":
        sockets.ip = "127.0.0.1"
    return sockets


def _config(kernelspec: str | None) -> dict[str, Any]:
    if kernelspec is None:
        return {}
    try:
        return {**json.loads(Path(kernelspec).read_bytes())["metadata"]["kernel_provisioner"]["config"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SandboxError(
            "bad_kernelspec",
            f"{kernelspec} holds no sandbox configuration ({error!r}).",
            "Make the entry again with `jupyter sandbox kernelspec add`.",
        ) from None


if __name__ == "__main__":
    sys.exit(main())
