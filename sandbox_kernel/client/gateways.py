"""Reaching gateways."""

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
_RETURN_SECONDS = 5


def own_socket(places: RuntimePaths) -> Path:
    """It changes with the code on disk, so after an upgrade new work goes to a new gateway and the old drains."""
    return places.runtime / f"{digest(sys.prefix, sorted(_stamps(str(_PACKAGE))))}.sock"


def _stamps(folder: str) -> list[tuple[str, int, int]]:
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:  # as while it is being upgraded
        for entry in entries:
            if entry.name.endswith(".py"):
                found.append((entry.path, (status := entry.stat()).st_mtime_ns, status.st_size))
            elif entry.name != "__pycache__" and entry.is_dir():
                found += _stamps(entry.path)
    return found


def log_file(path: Path) -> Path:
    return path.with_suffix(".log")


async def _ensure_listening(places: RuntimePaths, path: Path) -> None:
    """Make sure that something listens at `path`.

    The starter binds the socket under the lock and hands it over. So of any number of racing starters
    exactly one starts a gateway, and all can connect at once, without waiting for its imports.
    """
    # A gateway whose socket was removed makes it again. Its kernels' owners could not reach it past a second one.
    deadline = time.monotonic() + _RETURN_SECONDS
    while not path.exists() and _is_served(places, path) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    async with places.locked():
        if is_listening(path):
            return
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, log_file(path).open("ab") as log:
            listener.bind(str(path))
            listener.listen(1024)
            # -P and the root folder keep a notebook's folder off the gateway's import path.
            command = [sys.executable, "-P", "-m", "sandbox_kernel.gateway", "serve"]
            process = subprocess.Popen(
                [*command, str(places.state), str(places.runtime), os.path.expanduser("~")],
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                cwd="/",
                env=_import_environment(),
                start_new_session=True,
            )
    # It forks at once and its first process exits, so the gateway is no child of ours.
    while process.poll() is None:
        await asyncio.sleep(0.005)


def _is_served(places: RuntimePaths, path: Path) -> bool:
    """Return whether a living gateway has this socket as its own."""
    for lock in places.gateway_locks():
        with contextlib.suppress(OSError):
            if lock.read_bytes() == os.fsencode(path.name) and is_locked(lock):
                return True
    return False


def _import_environment() -> dict[str, str]:
    """Just enough for the gateway to import what we can."""
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
    if site.ENABLE_USER_SITE:
        env["PYTHONUSERBASE"] = site.getuserbase()
    else:
        env["PYTHONNOUSERSITE"] = "1"
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        if entries := [entry for entry in os.environ.get(name, "").split(":") if os.path.isabs(entry)]:
            env[name] = ":".join(entries)
    return env


_ANSWER_TIMEOUT = 60


async def connect() -> Connection:
    """Connect to this environment's gateway, starting it if need be. It stays up while the connection is open."""
    places = RuntimePaths.locate()
    places.prepare()
    path = own_socket(places)
    # A gateway that was just leaving drops the connection; the next round starts another.
    for _ in range(3):
        await _ensure_listening(places, path)
        with contextlib.suppress(GatewayLost):
            return await ping(path)
    log = TailBuffer()
    with contextlib.suppress(OSError):
        log.add(log_file(path).read_bytes())
    raise SandboxError(
        "gateway_failed",
        f"The sandbox gateway could not start:\n{log.text(lines=3)}",
        f"The whole log is in {log_file(path)}.",
    )


async def connect_if_up() -> Connection | None:
    with contextlib.suppress(GatewayLost):
        return await ping(await asyncio.to_thread(own_socket, RuntimePaths.locate()))
    return None


def is_outdated(connection: Connection) -> bool:
    """Blocks. Whether new work goes to another gateway, as it does after an upgrade."""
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
    connection = await Connection.open(path)
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            await connection.call(PING, Request())
    except TimeoutError:
        raise SandboxError(
            "gateway_failed",
            f"The sandbox gateway did not answer within {_ANSWER_TIMEOUT} s.",
            f"See {log_file(path)}, and end the `sandbox_kernel.gateway` process if it is stuck.",
        ) from None
    except SandboxError:
        connection.close()
        raise
    return connection
