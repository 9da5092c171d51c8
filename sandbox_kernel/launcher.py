"""The kernelspec's command, for editors that run it directly and do not support provisioners.

It starts the same sandbox as the provisioner, and stands in for the kernel's process: it forwards interrupts, and exits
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

from .aio import wait_at_most
from .api.kernels import ConnectionInfo
from .client import SandboxedKernel, read_config
from .errors import SandboxError, unsupported_system


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sandbox_kernel.launcher", allow_abbrev=False)
    parser.add_argument("-f", "--f", dest="connection_file", required=True, help="the editor's connection file")
    parser.add_argument("--kernelspec", help="the kernel.json that names the profile; the default profile without it")
    options, kernel_arguments = parser.parse_known_args()
    try:
        if refusal := unsupported_system():
            raise refusal
        return asyncio.run(_run(options.connection_file, options.kernelspec, kernel_arguments))
    except SandboxError as error:
        print(f"The sandboxed kernel did not start. {error}", file=sys.stderr)
        return 1
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM


async def _run(connection_file: str, kernelspec: str | None, arguments: list[str]) -> int:
    parent = os.getppid()
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task is not None
    interrupted = asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, interrupted.set)
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    kernel = SandboxedKernel(
        read_config(_read_provisioner_config(kernelspec), kernelspec or "the kernelspec"),
        Path(connection_file).stem.removeprefix("kernel-"),
        _print_message,
        _print_message,
    )
    try:
        await kernel.start(_read_sockets(connection_file), os.getcwd(), os.environ, arguments)
        interrupted.clear()
        while (code := kernel.poll()) is None:
            # A client that sets this variable expects its kernels to end when it does.
            if "JPY_PARENT_PID" in os.environ and os.getppid() != parent:
                return 1
            if await wait_at_most(0.1, interrupted.wait()):
                interrupted.clear()
                await kernel.signal(signal.SIGINT)
    finally:
        await kernel.close()
    return code if code >= 0 else 128 - code


def _print_message(text: str) -> None:
    print(text, file=sys.stderr)


def _read_sockets(path: str) -> ConnectionInfo:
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


def _read_provisioner_config(kernelspec: str | None) -> dict[str, Any]:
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
