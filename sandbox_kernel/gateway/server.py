"""The gateway's HTTP API. Users, agents and guests reach the same code, as different principals."""

import asyncio
import contextlib
import logging
import os
from typing import Any

import h11
import msgspec

from ..aio import Interrupted, TaskSet, run_until
from ..api.messages import Addressed, Event
from ..api.operation import MAX_REQUEST_BYTES, too_large
from ..api.operations import OPERATIONS, accepts_ended_sandbox
from ..errors import SandboxError, still_starting, suggest
from ..policy.access import ONLY_ON_CHILDREN, Principal, Role, Target, authorize
from ..store.relocation import known_folders
from ..text import quoted, wellformed
from ..wire.aio import Duplex
from ..wire.http import HttpPeer
from .call import Call, Client, InputStream
from .children.tree import Child
from .gateway import Gateway
from .routes import HANDLERS
from .sandbox.sandbox import Sandbox
from .workspace_sync.calls import and_sync

_HEAD = h11.Response(status_code=200, headers=[("Content-Type", "application/jsonl")])

log = logging.getLogger(__name__)


async def serve_connection(gateway: Gateway, duplex: Duplex, principal: Principal) -> None:
    """Serve calls until the peer hangs up, and then end the sandboxes that were tied to it."""
    peer, client = HttpPeer(duplex, server=True), Client(principal)
    try:
        with contextlib.suppress(OSError, h11.ProtocolError, Interrupted):
            while isinstance(request := await peer.receive(), h11.Request):
                body, given = (
                    await peer.body(MAX_REQUEST_BYTES),
                    InputStream(peer, lambda event: _send(peer, _line(event))),
                )
                await run_until(_answer(gateway, peer, client, given, request, body), given.until_hang_up())
                if given.is_open or not peer.next_cycle():
                    break
    finally:
        await asyncio.gather(*map(gateway.abandon, client.tied))


def _line(value: object) -> h11.Data:
    return h11.Data(msgspec.json.encode(value) + b"\n")


async def _send(peer: HttpPeer, *events: h11.Event) -> None:
    """The head goes with the first line, so that a quick call wakes its caller once."""
    await peer.send(*([_HEAD] if peer.state.our_state is h11.SEND_RESPONSE else []), *events)


async def _answer(
    gateway: Gateway, peer: HttpPeer, client: Client, given: InputStream, head: h11.Request, body: bytes | None
) -> None:
    async def emit(event: Event) -> None:
        await _send(peer, _line(event))

    async def report(text: str) -> None:
        with contextlib.suppress(OSError):
            await emit(Event(progress=text))

    reports, sandbox = TaskSet(), gateway.find(client.principal.sandbox or "")
    try:
        name, request = _read_request(client.principal, sandbox, head, body)
        if isinstance(request, Addressed):
            addressed = _find(gateway, sandbox, request.sandbox)
            sandbox = sandbox or addressed  # a guest's refusal goes on its own record
            _check_target(gateway, client.principal, name, request, addressed)
            sandbox = addressed
        call = Call(gateway, client, emit, lambda text: reports.spawn(report(text)), sandbox, given)
        if client.principal.role is Role.USER and (folder := getattr(request, "folder", None)):
            await asyncio.to_thread(lambda: known_folders(gateway.places).follow(os.path.realpath(folder)))
        work = HANDLERS[name](call, request)
        with contextlib.ExitStack() as stack:
            if sandbox:  # a guest's call on itself is made by a cell, and its notices go there
                work = and_sync(sandbox.twoway, name, request, work, None if call.is_from_inside else emit)
                if client.principal.sandbox and not call.is_from_inside:
                    stack.enter_context(sandbox.network.witness.telling(lambda t: call.progress(f"[sandbox] {t}")))
            last = _line({"result": await work})
    except SandboxError as error:
        if error.reason == "forbidden":
            gateway.insight.record_refusal(client.principal, sandbox, error.message)
        last = _failure(error)
    except (BrokenPipeError, ConnectionResetError):
        raise
    except Exception as error:
        log.exception("An operation failed")
        hint = f"The gateway's log in {gateway.places.runtime} has the details."
        last = _failure(SandboxError("internal", f"The gateway failed: {error!r}", hint))
    finally:
        if reports:
            await asyncio.sleep(0)
            await reports.cancel()
    await _send(peer, last, h11.EndOfMessage())


def _find(gateway: Gateway, own: Sandbox | None, reference: str | None) -> Sandbox | None:
    """`own` is a guest's."""
    if not reference:
        return own
    return (own and gateway.families.find_child(own, reference)) or gateway.find(reference)


def _read_request(principal: Principal, own: Sandbox | None, head: h11.Request, body: bytes | None) -> tuple[str, Any]:
    name = head.target.decode("latin-1").removeprefix("/operations/")
    if head.method != b"POST" or name not in OPERATIONS:
        raise SandboxError("unknown_operation", f"There is no operation {quoted(name)}.", suggest(name, OPERATIONS))
    if body is None:
        raise too_large()
    likely = own.target if own else None
    if own and name in ONLY_ON_CHILDREN:
        likely = Target(principal.owner, "", parent=own.identity.id)
    # First without the request, so that a refused caller learns nothing from how it is parsed.
    if refusal := authorize(principal, OPERATIONS[name], likely):
        raise refusal
    return name, OPERATIONS[name].decode(body)


def _check_target(
    gateway: Gateway, principal: Principal, name: str, request: Addressed, sandbox: Sandbox | None
) -> None:
    if refusal := authorize(principal, OPERATIONS[name], sandbox.target if sandbox else None):
        is_guests_child = sandbox is None and principal.sandbox
        raise (is_guests_child and gateway.why_ended(principal, request.sandbox or "")) or refusal
    # What outlasts a sandbox is the user's alone.
    if sandbox is None and (principal.agent or not accepts_ended_sandbox(name, request)):
        raise gateway.not_found(principal, request.sandbox or "")
    is_child = isinstance(sandbox, Child)
    if (principal.agent or is_child) and sandbox and not sandbox.is_set_up:
        raise still_starting()


def _failure(error: SandboxError) -> h11.Data:
    return _line({"error": {key: wellformed(text) for key, text in error.to_json().items()}})
