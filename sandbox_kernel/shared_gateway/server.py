"""The service's HTTP server.

A connection carries one call, whose body is decoded only once the Hub knows the caller.
"""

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
    "line": _Route(s.BoxIdRequest, start_box.open_control_connection),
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
    """Read one call, authenticate it, run its handler, and send the reply or the error."""
    keep_alive(writer)
    peer = HttpPeer(SocketDuplex(reader, writer), server=True)
    call = None
    with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                if not isinstance(head := await peer.receive(), h11.Request):
                    return
                body = await peer.body(s.MAX_REQUEST_BYTES)
            if body is None:
                raise SandboxError("too_large", "A request to the shared gateway may have 256 KiB.", "Send less.")
            token = _token(head)
            # The Hub revokes a server's token as it stops the server, perhaps before its sandboxes have ended.
            is_release = head.target == f"{s.PREFIX}release".encode()
            call = ServiceCall(service, await service.hub.identify(token, is_release), token, reader, writer)
            status, reply = 200, await _dispatch(call, head, body)
        except SandboxError as error:
            status, reply = _STATUS.get(error.reason, 400), _error_body(error)
        except (OSError, h11.ProtocolError):
            raise
        except Exception:
            log.exception("A call failed")
            failure = SandboxError("internal", "The shared gateway failed.", "Its log has the details.")
            status, reply = 500, _error_body(failure)
        if not (call and call.is_upgraded):
            text = msgspec.json.encode(reply) + b"\n"
            headers = [*_HEADERS, ("Content-Length", str(len(text)))]
            await peer.send(h11.Response(status_code=status, headers=headers), h11.Data(text), h11.EndOfMessage())


async def _dispatch(call: ServiceCall, head: h11.Request, body: bytes) -> object:
    call.account.calls.take()
    name = head.target.decode("latin-1").removeprefix(s.PREFIX)
    if head.method != b"POST" or name not in _ROUTES:
        raise SandboxError("unknown_operation", f"There is no call {quoted(name)}.", suggest(name, _ROUTES))
    try:
        if name in _FOR_ADMINISTRATORS and not call.identity.is_admin:
            hint = "Use a token from the Hub's token page that has admin:servers or custom:sandbox:admin."
            raise SandboxError("forbidden", "Only an administrator may do that.", hint)
        return await _ROUTES[name].handler(call, _decode(name, body))
    except SandboxError as error:
        log.debug("Refused the call %s of %r: %r", name, call.identity.name, error.message)
        call.account.count("refused", "", name).add(error.message)
        raise


def _decode(name: str, body: bytes) -> s.Request:
    try:
        return msgspec.json.decode(body, type=_ROUTES[name].request)
    except (ValueError, RecursionError) as error:
        message = printable(f"The shared gateway cannot use that request: {error}.", 300)
        raise SandboxError("bad_request", message, "Check that both ends have the same release.") from None


def _token(head: h11.Request) -> str:
    authorization = next((value for name, value in head.headers if name == b"authorization"), b"")
    match = re.fullmatch(rb"(?i:token|bearer) +([!-~]{1,1000})", authorization)
    return match[1].decode() if match else ""


def _error_body(error: SandboxError) -> dict[str, str]:
    return {key: wellformed(text) for key, text in error.to_json().items()}
