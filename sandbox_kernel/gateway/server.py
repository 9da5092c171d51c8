"""The gateway's HTTP API. Users, MCP clients and guests reach the same code, as different principals.

Every call is authorised here, before its handler runs. `api/operation.py` describes the protocol.
"""

import asyncio
import contextlib
import functools
import logging
import os
from collections import deque
from collections.abc import Iterable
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
from . import logs
from .call import Call, Client, InputStream
from .gateway import Gateway
from .routes import HANDLERS
from .sandbox.notices import FOR_COMMANDS, WORKSPACE_SYNC
from .sandbox.sandbox import Sandbox

_MAX_SYNC_NOTICES = 20
_RESPONSE_HEAD = h11.Response(status_code=200, headers=[("Content-Type", "application/jsonl")])

log = logging.getLogger(__name__)


async def serve_connection(gateway: Gateway, duplex: Duplex, principal: Principal) -> None:
    """Serve calls until the peer hangs up, and then end the sandboxes that were tied to it."""
    peer = HttpPeer(duplex, server=True)
    client = Client(principal)
    try:
        with contextlib.suppress(OSError, h11.ProtocolError, Interrupted):
            while isinstance(request := await peer.receive(), h11.Request):
                body = await peer.body(MAX_REQUEST_BYTES)
                input_stream = InputStream(peer, lambda event: _send(peer, _line(event)))
                await run_until(
                    _answer(gateway, peer, client, input_stream, request, body), input_stream.until_hang_up()
                )
                if input_stream.is_open or not peer.next_cycle():
                    break
    finally:
        await asyncio.gather(*map(gateway.abandon, client.tied))


def _line(value: object) -> h11.Data:
    return h11.Data(msgspec.json.encode(value) + b"\n")


async def _send(peer: HttpPeer, *events: h11.Event) -> None:
    """Send part of a reply. The head goes with the first line, so that a quick call wakes its caller only once."""
    if peer.state.our_state is h11.SEND_RESPONSE:
        events = (_RESPONSE_HEAD, *events)
    await peer.send(*events)


async def _answer(
    gateway: Gateway, peer: HttpPeer, client: Client, input_stream: InputStream, head: h11.Request, body: bytes | None
) -> None:
    """Authorise and run one call, and send its result or its error as the last line of the reply."""

    async def emit(event: Event) -> None:
        await _send(peer, _line(event))

    async def report(text: str) -> None:
        with contextlib.suppress(OSError):
            await emit(Event(progress=text))

    reports = TaskSet()
    sandbox = gateway.find(client.principal.sandbox or "")
    try:
        name, request = _read_request(client.principal, sandbox, head, body)
        if isinstance(request, Addressed):
            addressed = _find(gateway, sandbox, request.sandbox)
            sandbox = sandbox or addressed  # a refusal of a guest is recorded for the guest's own sandbox
            _check_target(gateway, client.principal, name, request, addressed)
            sandbox = addressed
        call = Call(gateway, client, emit, lambda text: reports.spawn(report(text)), sandbox, input_stream)
        if client.principal.role is Role.USER and (folder := getattr(request, "folder", None)):
            await asyncio.to_thread(lambda: known_folders(gateway.runtime_paths).follow(os.path.realpath(folder)))
        last = _line({"result": await _handle(call, name, request)})
    except SandboxError as error:
        log.debug("%r failed with %s: %r", head.target[:100].decode("latin-1"), error.reason, error.message)
        if error.reason == "forbidden":
            gateway.telemetry.record_refusal(client.principal, sandbox, error.message)
        last = _error_line(error)
    except (BrokenPipeError, ConnectionResetError):
        raise
    except Exception as error:
        log.exception("An operation failed")
        hint = "`jupyter sandbox gateway logs` shows the details."
        last = _error_line(SandboxError("internal", f"The gateway failed: {error!r}", hint))
    finally:
        if reports:
            await asyncio.sleep(0)  # let the last lines of progress be written
            await reports.cancel()
    await _send(peer, last, h11.EndOfMessage())


async def _handle(call: Call, name: str, request: object) -> object:
    """Run an operation's handler, and give the caller the notices that arose meanwhile."""
    handler = functools.partial(HANDLERS[name], call, request)
    if (sandbox := call.addressed) is None:
        return await handler()
    logs.current_sandbox.set(sandbox.identity.id)
    if call.is_from_inside:  # a cell has made this call, and the notices go under that cell
        return await sandbox.during_call(name, handler)
    sync_notices: deque[str] = deque(maxlen=_MAX_SYNC_NOTICES)
    with contextlib.ExitStack() as stack:
        stack.enter_context(sandbox.notices.listening(sync_notices.append, WORKSPACE_SYNC))
        if call.principal.sandbox:  # a parent is calling its child
            to_parent = sandbox.notices.listening(lambda text: call.progress(f"[sandbox] {text}"), *FOR_COMMANDS)
            stack.enter_context(to_parent)
        try:
            result = await sandbox.during_call(name, handler)
        except SandboxError:
            await _emit_notices(call, sync_notices)
            raise
    in_reply = getattr(result, "notices", None)
    if in_reply is not None:
        in_reply.extend(sync_notices)
    if in_reply is None or getattr(request, "stream", False):
        await _emit_notices(call, sync_notices)
    return result


async def _emit_notices(call: Call, notices: Iterable[str]) -> None:
    for text in notices:
        await call.emit(Event(progress=f"[sandbox] {text}"))


def _find(gateway: Gateway, own: Sandbox | None, reference: str | None) -> Sandbox | None:
    """Find the sandbox that a request names. `own` is a calling guest's sandbox, whose children come first."""
    if not reference:
        return own
    return (own and gateway.tree.find_child(own, reference)) or gateway.find(reference)


def _read_request(principal: Principal, own: Sandbox | None, head: h11.Request, body: bytes | None) -> tuple[str, Any]:
    """Return the operation's name and its decoded request, if the caller may call that operation at all."""
    name = head.target.decode("latin-1").removeprefix("/operations/")
    if head.method != b"POST" or name not in OPERATIONS:
        raise SandboxError("unknown_operation", f"There is no operation {quoted(name)}.", suggest(name, OPERATIONS))
    if body is None:
        raise too_large()
    assumed_target = own.target if own else None
    if own and name in ONLY_ON_CHILDREN:
        assumed_target = Target(principal.owner, "", parent=own.identity.id)
    # Authorise before decoding, so that a refused caller learns nothing from how it is parsed.
    if refusal := authorize(principal, OPERATIONS[name], assumed_target):
        raise refusal
    return name, OPERATIONS[name].decode(body)


def _check_target(
    gateway: Gateway, principal: Principal, name: str, request: Addressed, sandbox: Sandbox | None
) -> None:
    """Raise SandboxError unless the caller may address this sandbox now. None is one that was not found."""
    if refusal := authorize(principal, OPERATIONS[name], sandbox.target if sandbox else None):
        if sandbox is None and principal.sandbox:  # a guest may have named a child that has ended
            raise gateway.why_ended(principal, request.sandbox or "") or refusal
        raise refusal
    # Only the user may reach what outlasts a sandbox.
    if sandbox is None and (principal.agent or not accepts_ended_sandbox(name, request)):
        raise gateway.not_found(principal, request.sandbox or "")
    if sandbox and (principal.agent or sandbox.parent) and not sandbox.is_set_up:
        raise still_starting()


def _error_line(error: SandboxError) -> h11.Data:
    return _line({"error": {key: wellformed(text) for key, text in error.to_json().items()}})
