"""The service's HTTP: one call to a connection, and nothing parsed for a caller whom the Hub does not know."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import h11
import msgspec

from ..api import shared_gateway as s
from ..errors import SandboxError, suggest
from ..text import printable, quoted, wellformed
from ..wire.aio import SocketDuplex, keep_alive
from ..wire.http import HttpPeer
from . import ops, start_box
from .ops import ServiceCall
from .service import Service

REQUEST_TIMEOUT = 20
_HEADERS = [("Content-Type", "application/json"), ("Connection", "close")]
_STATUS = {"not_logged_in": 401, "forbidden": 403, "not_found": 404, "unknown_operation": 404, "too_many": 429}
_STATUS |= {"engine_unavailable": 503, "internal": 500, "store_failed": 500}

log = logging.getLogger(__name__)


class _Route(NamedTuple):
    request: type[s.Request]
    handler: Callable[[ServiceCall, Any], Awaitable[object]]


_FOR_USERS = {
    "terms": _Route(s.ProfileRequest, ops.terms),
    "ask": _Route(s.SubmitAccessRequest, ops.ask),
    "discard": _Route(s.VolumesRequest, ops.discard),
    "release": _Route(s.VolumesRequest, ops.release),
    "box": _Route(s.StartBox, start_box.run_box),
    "line": _Route(s.BoxIdRequest, start_box.join_line),
}
_FOR_ADMINISTRATORS = {
    "sandboxes": _Route(s.AdminQuery, ops.sandboxes),
    "stop": _Route(s.StopBoxes, ops.stop),
    "usage": _Route(s.AdminQuery, ops.usage),
    "audit": _Route(s.AdminQuery, ops.audit),
    "requests": _Route(s.AdminQuery, ops.requests),
    "grant": _Route(s.AnswerAccessRequest, ops.grant),
    "reject": _Route(s.AnswerAccessRequest, ops.reject),
}
_ROUTES = _FOR_USERS | _FOR_ADMINISTRATORS


async def serve_connection(service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    keep_alive(writer)
    peer, call = HttpPeer(SocketDuplex(reader, writer), server=True), None
    with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                if not isinstance(head := await peer.receive(), h11.Request):
                    return
                body = await peer.body(s.MAX_REQUEST_BYTES)
            if body is None:
                raise SandboxError("too_large", "A request to the shared gateway may have 256 KiB.", "Send less.")
            # The Hub revokes a server's token as it stops it, which may be before its sandboxes have ended.
            token, is_farewell = _token(head), head.target == f"{s.PREFIX}release".encode()
            call = ServiceCall(service, await service.hub.identify(token, is_farewell), token, reader, writer)
            status, reply = 200, await _answer(call, head, body)
        except SandboxError as error:
            status, reply = _STATUS.get(error.reason, 400), _failure(error)
        except (OSError, h11.ProtocolError):
            raise
        except Exception:
            log.exception("A call failed")
            failure = SandboxError("internal", "The shared gateway failed.", "Its log has the details.")
            status, reply = 500, _failure(failure)
        if not (call and call.has_switched):
            text = msgspec.json.encode(reply) + b"\n"
            headers = [*_HEADERS, ("Content-Length", str(len(text)))]
            await peer.send(h11.Response(status_code=status, headers=headers), h11.Data(text), h11.EndOfMessage())


async def _answer(call: ServiceCall, head: h11.Request, body: bytes) -> object:
    call.account.calls.take()
    name = head.target.decode("latin-1").removeprefix(s.PREFIX)
    if head.method != b"POST" or name not in _ROUTES:
        raise SandboxError("unknown_operation", f"There is no call {quoted(name)}.", suggest(name, _ROUTES))
    try:
        if name in _FOR_ADMINISTRATORS and not call.member.is_admin:
            hint = "Use a token from the Hub's token page that has admin:servers or custom:sandbox:admin."
            raise SandboxError("forbidden", "Only an administrator may do that.", hint)
        return await _ROUTES[name].handler(call, _decode(name, body))
    except SandboxError as error:
        call.account.count("refused", "", name).add(error.message)
        raise


def _decode(name: str, body: bytes) -> s.Request:
    try:
        return msgspec.json.decode(body, type=_ROUTES[name].request)
    except (ValueError, RecursionError) as error:
        message = printable(f"The shared gateway cannot use that request: {error}.", 300)
        raise SandboxError("bad_request", message, "Check that both ends have the same release.") from None


def _token(head: h11.Request) -> str:
    given = next((value for name, value in head.headers if name == b"authorization"), b"")
    found = re.fullmatch(rb"(?i:token|bearer) +([!-~]{1,1000})", given)
    return found[1].decode() if found else ""


def _failure(error: SandboxError) -> dict[str, str]:
    return {key: wellformed(text) for key, text in error.to_json().items()}
