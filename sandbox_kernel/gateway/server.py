"""The gateway's HTTP API. Users and guests reach the same code, as different principals."""

import asyncio
import contextlib
import logging
from typing import Any

import h11
import msgspec

from ..api.messages import Addressed, Event, Lasting
from ..api.operations import MAX_REQUEST_BYTES, OPERATIONS, too_large
from ..errors import SandboxError, suggest
from ..policy.access import Principal, Target, authorize
from ..text import quoted, wellformed
from ..wire.aio import Duplex
from ..wire.http import Peer
from .gateway import Gateway
from .handlers import HANDLERS, Call
from .sandbox import Sandbox
from .tasks import Interrupted, Tasks, unless

log = logging.getLogger(__name__)


async def serve_connection(gateway: Gateway, duplex: Duplex, principal: Principal) -> None:
    """Serve calls until the peer hangs up, and then end the sandboxes that were tied to it."""
    peer = Peer(duplex, server=True)
    tied: list[Sandbox] = []
    try:
        with contextlib.suppress(OSError, h11.ProtocolError, Interrupted):
            while isinstance(request := await peer.receive(), h11.Request):
                body = await _read_body(peer)
                await unless(_answer(gateway, peer, principal, tied, request, body), _hang_up(peer))
                if not peer.next_cycle():
                    break
    finally:
        await asyncio.gather(*map(gateway.abandon, tied))


async def _read_body(peer: Peer) -> bytes | None:
    body = bytearray()
    while isinstance(event := await peer.receive(), h11.Data):
        body += event.data
        if len(body) > MAX_REQUEST_BYTES:
            return None
    return bytes(body)


async def _hang_up(peer: Peer) -> None:
    """What arrives meanwhile is kept for the next request."""
    with contextlib.suppress(OSError):
        while data := await peer.duplex.read():
            peer.state.receive_data(data)
            if len(peer.state.trailing_data[0]) > MAX_REQUEST_BYTES:
                return


async def _answer(
    gateway: Gateway,
    peer: Peer,
    principal: Principal,
    tied: list[Sandbox],
    head: h11.Request,
    body: bytes | None,
) -> None:
    def line(value: object) -> h11.Data:
        return h11.Data(msgspec.json.encode(value) + b"\n")

    async def emit(event: Event) -> None:
        await peer.send(line(event))

    async def report(text: str) -> None:
        with contextlib.suppress(OSError):
            await emit(Event(progress=text))

    reports = Tasks()
    await peer.send(h11.Response(status_code=200, headers=[("Content-Type", "application/jsonl")]))
    try:
        name, request, sandbox = _admit(gateway, principal, head, body)
        call = Call(gateway, principal, tied, emit, lambda text: reports.spawn(report(text)), sandbox)
        last: dict[str, object] = {"result": await HANDLERS[name](call, request)}
    except SandboxError as error:
        last = {"error": _wellformed(error)}
    except (BrokenPipeError, ConnectionResetError):
        raise
    except Exception as error:
        log.exception("An operation failed")
        hint = f"The gateway's log in {gateway.places.runtime} has the details."
        last = {"error": _wellformed(SandboxError("internal", f"The gateway failed: {error!r}", hint))}
    finally:
        await asyncio.sleep(0)
        await reports.cancel()
    await peer.send(line(last), h11.EndOfMessage())


def _admit(
    gateway: Gateway, principal: Principal, head: h11.Request, body: bytes | None
) -> tuple[str, Any, Sandbox | None]:
    name = head.target.decode("latin-1").removeprefix("/operations/")
    if head.method != b"POST" or name not in OPERATIONS:
        raise SandboxError("unknown_operation", f"There is no operation {quoted(name)}.", suggest(name, OPERATIONS))
    if body is None:
        raise too_large()
    operation = OPERATIONS[name]
    own = Target(principal.owner, principal.sandbox) if principal.sandbox else None
    # First without the request, so that a refused caller learns nothing from how it is parsed.
    if refusal := authorize(principal, operation, own):
        raise refusal
    request = operation.decode(body)
    if not isinstance(request, Addressed):
        return name, request, None
    reference = request.sandbox or principal.sandbox or ""
    sandbox = gateway.find(reference)
    target = Target(sandbox.identity.owner, sandbox.identity.id) if sandbox else None
    if refusal := authorize(principal, operation, target):
        raise refusal
    if sandbox is None and not isinstance(request, Lasting):
        raise SandboxError("not_found", f"There is no sandbox {quoted(reference)}.", "See `jupyter sandbox list`.")
    return name, request, sandbox


def _wellformed(error: SandboxError) -> dict[str, str]:
    return {key: wellformed(text) for key, text in error.to_json().items()}
