"""Reaching gateways."""

import asyncio
import contextlib
from pathlib import Path

from ..api.lifecycle import PING, STOP
from ..api.messages import Request
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..text import Tail
from . import starter
from .connection import Connection, GatewayLost

_ANSWER_TIMEOUT = 60


async def connect() -> Connection:
    """Connect to this environment's gateway, starting it if need be. It stays up while the connection is open."""
    places = RuntimePaths.locate()
    places.prepare()
    path = starter.own_socket(places)
    # A gateway that was just leaving drops the connection; the next round starts another.
    for _ in range(3):
        await starter.start(places, path)
        with contextlib.suppress(GatewayLost):
            return await greet(path)
    log = Tail()
    with contextlib.suppress(OSError):
        log.add(starter.log_file(path).read_bytes())
    raise SandboxError(
        "gateway_failed",
        f"The sandbox gateway could not start:\n{log.text(lines=3)}",
        f"The whole log is in {starter.log_file(path)}.",
    )


async def connect_if_up() -> Connection | None:
    with contextlib.suppress(GatewayLost):
        return await greet(await asyncio.to_thread(starter.own_socket, RuntimePaths.locate()))
    return None


def is_outdated(connection: Connection) -> bool:
    """Blocks. Whether new work goes to another gateway, as it does after an upgrade."""
    return connection.path != starter.own_socket(RuntimePaths.locate())


async def stop_gateways() -> int:
    """Stop every gateway of this state folder, and return how many there were."""
    stopped = 0
    for path in RuntimePaths.locate().gateway_sockets():
        with contextlib.suppress(GatewayLost), await greet(path) as connection:
            await connection.send(STOP, Request())
            stopped += 1
            # The connection ends when the process does.
            while True:
                await connection.receive(STOP)
    return stopped


async def greet(path: Path) -> Connection:
    connection = await Connection.open(path)
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            await connection.call(PING, Request())
    except TimeoutError:
        raise SandboxError(
            "gateway_failed",
            f"The sandbox gateway did not answer within {_ANSWER_TIMEOUT} s.",
            f"See {starter.log_file(path)}, and end the `sandbox_kernel.gateway` process if it is stuck.",
        ) from None
    except SandboxError:
        connection.close()
        raise
    return connection
