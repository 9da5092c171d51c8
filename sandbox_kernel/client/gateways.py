"""Finding the right gateway. New sandboxes go to this environment's; existing ones may be on any."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..api import operations
from ..api.messages import Request, Status
from ..api.operations import Operation, ReplyT, RequestT
from ..api.places import Places
from ..errors import SandboxError
from ..text import Tail, quoted
from . import starter
from .connection import Connection, GatewayLost, OnEvent

_ANSWER_TIMEOUT = 60


async def connect() -> Connection:
    """Connect to this environment's gateway, starting it if need be. It stays up while the connection is open."""
    places = Places.locate()
    places.prepare()
    path = starter.own_socket(places)
    # A gateway that was just leaving drops the connection; the next round starts another.
    for _ in range(3):
        await starter.start(places, path)
        with contextlib.suppress(GatewayLost):
            return await _greet(path)
    log = Tail()
    with contextlib.suppress(OSError):
        log.add(starter.log_file(path).read_bytes())
    raise SandboxError(
        "gateway_failed",
        f"The sandbox gateway could not start:\n{log.text(lines=3)}",
        f"The whole log is in {starter.log_file(path)}.",
    )


async def list_sandboxes() -> list[Status]:
    found = []
    for path in Places.locate().gateway_sockets():
        with contextlib.suppress(GatewayLost), await _greet(path) as connection:
            found += (await connection.call(operations.LIST, Request())).sandboxes
    return sorted(found, key=lambda status: status.created)


async def call_gateway(operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
    """Call an operation that any gateway can serve."""
    with await connect() as connection:
        return await connection.call(operation, request)


async def call_sandbox(
    operation: Operation[RequestT, ReplyT], request: RequestT, on_event: OnEvent | None = None
) -> ReplyT:
    """Call an operation on whichever gateway has the sandbox that the request names."""
    for path in Places.locate().gateway_sockets():
        try:
            connection = await _greet(path)
        except GatewayLost:
            continue
        with connection, _unless("not_found"):
            return await connection.call(operation, request, on_event)
    raise SandboxError(
        "not_found",
        f"There is no sandbox {quoted(str(getattr(request, 'sandbox', '')))}.",
        "It may have reached the end of its lifetime. `jupyter sandbox list` shows the running ones.",
    )


async def stop_gateways() -> int:
    """Stop every gateway of this state folder, and return how many there were."""
    stopped = 0
    for path in Places.locate().gateway_sockets():
        with contextlib.suppress(GatewayLost), await _greet(path) as connection:
            await connection.send(operations.STOP, Request())
            stopped += 1
            # The connection ends when the process does.
            while True:
                await connection.receive(operations.STOP)
    return stopped


async def _greet(path: Path) -> Connection:
    connection = await Connection.open(path)
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT):
            await connection.call(operations.PING, Request())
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


@contextlib.contextmanager
def _unless(reason: str) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        if error.reason != reason:
            raise
