"""Finding, starting and stopping gateways."""

import asyncio
import contextlib
import os
import site
import socket
import subprocess
import sys
import time
from pathlib import Path

from ..api.lifecycle import PING, STOP
from ..api.messages import Request
from ..api.paths import RuntimePaths, digest, is_listening, is_locked
from ..errors import SandboxError
from ..text import TailBuffer
from .connection import Connection, GatewayLost

_PACKAGE = Path(__file__).parent.parent
_REBIND_SECONDS = 5
_PING_TIMEOUT = 60


def own_socket(paths: RuntimePaths) -> Path:
    """Return the socket path of this environment's gateway.

    The path changes with the code on disk. So after an upgrade new work goes to a new gateway, and the old one exits
    once it is idle.
    """
    return paths.runtime / f"{digest(sys.prefix, sorted(_source_stamps(str(_PACKAGE))))}.sock"


def _source_stamps(folder: str) -> list[tuple[str, int, int]]:
    """Return the path, modification time and size of each Python file under `folder`."""
    stamps = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:  # an upgrade may be removing them
        for entry in entries:
            if entry.name.endswith(".py"):
                status = entry.stat()
                stamps.append((entry.path, status.st_mtime_ns, status.st_size))
            elif entry.name != "__pycache__" and entry.is_dir():
                stamps += _source_stamps(entry.path)
    return stamps


def log_file(path: Path) -> Path:
    return path.with_suffix(".log")


async def _ensure_listening(paths: RuntimePaths, path: Path) -> None:
    """Start a gateway at `path`, unless one is listening there.

    The client binds the socket under a lock and hands it to the gateway. So if several clients race, exactly one starts
    a gateway, and all can connect without waiting for its imports.
    """
    # A gateway whose socket was removed binds it again. Wait for that: a second gateway would hide it from its clients.
    deadline = time.monotonic() + _REBIND_SECONDS
    while not path.exists() and _has_live_gateway(paths, path) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    async with paths.locked():
        if is_listening(path):
            return
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, log_file(path).open("ab") as log:
            listener.bind(str(path))
            listener.listen(1024)
            # -P and the root folder keep a notebook's folder off the gateway's import path.
            command = [sys.executable, "-P", "-m", "sandbox_kernel.gateway", "serve"]
            process = subprocess.Popen(
                [*command, str(paths.state), str(paths.runtime), os.path.expanduser("~")],
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                cwd="/",
                env=_import_environment(),
                start_new_session=True,
            )
    # The gateway forks at once and its first process exits, so it does not stay our child.
    while process.poll() is None:
        await asyncio.sleep(0.005)


def _has_live_gateway(paths: RuntimePaths, path: Path) -> bool:
    """Return True if a running gateway owns this socket path."""
    for lock in paths.gateway_locks():
        with contextlib.suppress(OSError):
            if lock.read_bytes() == os.fsencode(path.name) and is_locked(lock):
                return True
    return False


def _import_environment() -> dict[str, str]:
    """Return the least environment in which the gateway can import the same packages as this process."""
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
    if site.ENABLE_USER_SITE:
        env["PYTHONUSERBASE"] = site.getuserbase()
    else:
        env["PYTHONNOUSERSITE"] = "1"
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        if entries := [entry for entry in os.environ.get(name, "").split(":") if os.path.isabs(entry)]:
            env[name] = ":".join(entries)
    return env


async def connect() -> Connection:
    """Connect to this environment's gateway, and start it if necessary. It stays up while the connection is open."""
    paths = RuntimePaths.locate()
    paths.prepare()
    path = own_socket(paths)
    # A gateway that is just exiting drops the connection. The next attempt then starts a new one.
    for _ in range(3):
        await _ensure_listening(paths, path)
        with contextlib.suppress(GatewayLost):
            return await ping(path)
    raise _start_failure(log_file(path))


def _start_failure(log: Path) -> SandboxError:
    from .gateway_log import problems_in

    cause = TailBuffer()
    with contextlib.suppress(OSError):
        cause.add(problems_in(log.read_bytes()).encode())
    return SandboxError(
        "gateway_failed",
        f"The sandbox gateway could not start:\n{cause.text(lines=3)}",
        f"`jupyter sandbox gateway logs` shows the whole log, which is in {log}.",
    )


async def connect_if_up() -> Connection | None:
    """Connect to this environment's gateway, or return None if it is not running."""
    with contextlib.suppress(GatewayLost):
        return await ping(await asyncio.to_thread(own_socket, RuntimePaths.locate()))
    return None


def is_outdated(connection: Connection) -> bool:
    """Return True if new work goes to a different gateway, as it does after an upgrade.

    This blocks; call it in a thread.
    """
    return connection.path != own_socket(RuntimePaths.locate())


async def stop_gateways() -> int:
    """Stop every gateway of this state folder, and return how many there were."""
    stopped = 0
    for path in RuntimePaths.locate().gateway_sockets():
        with contextlib.suppress(GatewayLost), await ping(path) as connection:
            await connection.send(STOP, Request())
            stopped += 1
            # The connection ends when the process does.
            while True:
                await connection.receive(STOP)
    return stopped


async def ping(path: Path) -> Connection:
    """Connect to the gateway at `path` and wait until it answers. Raise GatewayLost if it has gone."""
    connection = await Connection.open(path)
    try:
        async with asyncio.timeout(_PING_TIMEOUT):
            await connection.call(PING, Request())
    except TimeoutError:
        raise SandboxError(
            "gateway_failed",
            f"The sandbox gateway did not answer within {_PING_TIMEOUT} s.",
            "Read `jupyter sandbox gateway logs`, and end the `sandbox_kernel.gateway` process if it is stuck.",
        ) from None
    except SandboxError:
        connection.close()
        raise
    return connection
