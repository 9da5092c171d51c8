"""HTTP/1.1 by h11: whole connections on any duplex, and single heads for streams that then carry something else."""

import contextlib
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import h11

from .aio import Duplex, PrefixedStream

MAX_HEAD_BYTES = 64 * 1024
FRAMING_HEADERS = {b"content-length", b"transfer-encoding"}
WEBSOCKET_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]

Headers = list[tuple[bytes, bytes]]
ResponseHead = h11.Response | h11.InformationalResponse

# h11 handles a response only after a request, and a 101 only after a request to upgrade.
_UPGRADE_REQUEST = h11.Request(method="GET", target="/", headers=[(b"Host", b"localhost"), *WEBSOCKET_UPGRADE])


class HttpPeer:
    """One end of an HTTP connection. `server` says whether our side is the server."""

    def __init__(self, duplex: Duplex, *, server: bool) -> None:
        self.duplex = duplex
        self.state = h11.Connection(h11.SERVER if server else h11.CLIENT, MAX_HEAD_BYTES)

    async def receive(self) -> Any:
        """Return the next h11 event. Raise h11.RemoteProtocolError for malformed HTTP."""
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.duplex.read())
        return event

    async def body(self, limit: int) -> bytes | None:
        """Read the whole body. Return None as soon as it is longer than `limit`."""
        body = bytearray()
        while isinstance(event := await self.receive(), h11.Data):
            body += event.data
            if len(body) > limit:
                return None
        return bytes(body)

    async def send(self, *events: h11.Event) -> None:
        await self.duplex.write(b"".join(self.state.send(event) or b"" for event in events))

    async def send_continue(self) -> None:
        """Send `100 Continue` if the client is waiting for it before it sends its body."""
        if self.state.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))

    def next_cycle(self) -> bool:
        """Get ready for another request. Return False if the connection cannot carry one."""
        if self.state.our_state is not h11.DONE or self.state.their_state is not h11.DONE:
            return False
        self.state.start_next_cycle()
        return True

    def detach(self) -> Duplex:
        """Return the raw stream after a CONNECT or an upgrade. It starts with what h11 has already read ahead."""
        return PrefixedStream(self.duplex, self.state.trailing_data[0])


def header(message: h11.Request | ResponseHead, name: bytes) -> bytes:
    """Return a header's values in lower case, joined by commas, or b"". `name` must be in lower case."""
    return b",".join(value for key, value in message.headers if key == name).lower()


def encode_request(method: str, target: str, headers: Iterable[tuple[str, str]], version: str = "HTTP/1.1") -> bytes:
    """Return a request's head. Raise h11.LocalProtocolError if it is not valid HTTP, or has no Host header."""
    request = h11.Request(method=method, target=target.encode("latin-1"), headers=_to_bytes(headers))
    head = h11.Connection(h11.CLIENT).send(request)
    # h11 writes only HTTP/1.1, but a request that is passed on keeps its version: HTTP/1.0 has no chunked replies.
    if version == "HTTP/1.0":
        return head.replace(b" HTTP/1.1\r\n", b" HTTP/1.0\r\n", 1)
    return head


def encode_response(status: int, headers: Iterable[tuple[str, str]], body: bytes = b"") -> bytes:
    """Return a whole response. Content-Length is added, except to an informational one such as 101."""
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(h11.Connection(h11.CLIENT).send(_UPGRADE_REQUEST))
    connection.next_event()
    reason = HTTPStatus(status).phrase
    if status < 200:
        return connection.send(h11.InformationalResponse(status_code=status, headers=_to_bytes(headers), reason=reason))
    fields = _to_bytes([*headers, ("Content-Length", str(len(body)))])
    return connection.send(h11.Response(status_code=status, headers=fields, reason=reason)) + body


def parse_response(head: bytes) -> ResponseHead:
    """Parse a response's head, up to and including its empty line. Raise ConnectionError if it is malformed."""
    connection = h11.Connection(h11.CLIENT)
    connection.send(_UPGRADE_REQUEST)
    connection.receive_data(head)
    with contextlib.suppress(h11.RemoteProtocolError):
        if isinstance(event := connection.next_event(), ResponseHead):
            return event
    raise ConnectionError("the reply is not HTTP")


def _to_bytes(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
