"""Carrying one HTTP request and its reply. Both are parsed and written anew, never passed on as they came.

Redirects are not followed: the client's next request gets its own decision.
"""

import asyncio
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import h11

from ..policy.hosts import format_host
from ..wire.aio import PrefixedStream, splice
from ..wire.http import FRAMING_HEADERS, WEBSOCKET_UPGRADE, Headers, HttpPeer, ResponseHead, header
from . import dialer, downloads
from .errors import Unreachable
from .gate import EgressConnection, Gate
from .scrub import ScrubbedWebSocket, Scrubber
from .substitution import MAX_BODY_BYTES, Substitution

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_PIECE = 256 * 1024
_MAX_EXPANSION = 200


class Unreadable(Exception):
    """A body cannot be scrubbed. The text says what it does instead."""


def end_to_end(message: h11.Request | ResponseHead, *more: bytes) -> Headers:
    listed = (word.strip() for word in header(message, b"connection").split(b","))
    dropped = ({*_HOP_BY_HOP, *listed} - FRAMING_HEADERS) | set(more)
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def rewritten(head: ResponseHead, scrubber: Scrubber, more: Headers, dropped: Iterable[bytes] = ()) -> ResponseHead:
    headers = [
        (scrubber.whole(name), value if name.lower() in FRAMING_HEADERS else scrubber.whole(value))
        for name, value in end_to_end(head, *dropped)
    ]
    return type(head)(status_code=head.status_code, headers=[*headers, *more], reason=scrubber.whole(head.reason))


async def pass_on(
    head: h11.Response,
    server: HttpPeer,
    client: HttpPeer,
    scrubber: Scrubber,
    must_read: bool,
    more: Headers,
    watch: Callable[[bytes], None] | None,
) -> None:
    """Send a reply on to the client. `watch` is given each piece of the body first.

    With `must_read`, a body that is compressed although we asked for none is unpacked, or else refused.
    """
    encoding = header(head, b"content-encoding") if must_read else b""
    unpacker = None if encoding in (b"", b"identity") else _Unpacker(encoding)
    await client.send(rewritten(head, scrubber, more, (b"content-encoding", *FRAMING_HEADERS) if unpacker else ()))
    while isinstance(event := await server.receive(), h11.Data):
        for piece in unpacker.pieces(event.data) if unpacker else (event.data,):
            if watch:
                watch(piece)
            if safe := scrubber.part(piece) if must_read else piece:
                await client.send(h11.Data(safe))
    if rest := scrubber.rest():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())


class _Unpacker:
    def __init__(self, encoding: bytes) -> None:
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise Unreadable("is compressed in a way that cannot be checked for secrets")
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._room = 64 << 20
        self._may_be_bare = encoding == b"deflate"

    def pieces(self, data: bytes) -> Iterator[bytes]:
        if self._may_be_bare and data[0] & 15 != zlib.DEFLATED:  # some servers leave zlib's header off
            self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)
        self._may_be_bare = False
        self._room += _MAX_EXPANSION * len(data)
        while True:
            if self._zlib.eof:  # gzip files may follow one another
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._zlib.decompress(data, _PIECE)
            except zlib.error:
                raise Unreadable("has broken compression") from None
            self._room -= len(piece)
            if self._room < 0:
                raise Unreadable(f"unpacks to more than {_MAX_EXPANSION} times its size")
            yield piece
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if not data and (self._zlib.eof or len(piece) < _PIECE):
                return


BODY_TIMEOUT = 300
"""For each piece of a request's body, or for the whole of one that gets a secret."""
_CLOSE = [(b"Connection", b"close")]
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")

Watch = Callable[[bytes], None] | None


@dataclass(frozen=True)
class Forwarder:
    gate: Gate
    client: HttpPeer
    server: HttpPeer
    connection: EgressConnection
    secure: bool
    """Whether the server has proved that it is the endpoint."""
    is_origin: bool
    """Whether the client takes us for the server, so that the two connections last as long as each other."""

    async def forward(self, request: h11.Request, path: bytes) -> None:
        endpoint, proxy = self.connection.endpoint, self.connection.dialled.proxy
        body = await downloads.admit(self.gate, self.connection, self.client, request, path)
        echoes = self.gate.vault.to_scrub(endpoint)
        watch = self.gate.tokens.body_reader(self.gate.policy.presets_for(endpoint), request.method, path)
        reads_reply = bool(echoes or watch)
        if echoes and request.method == b"TRACE":
            raise ValueError("TRACE would send a secret back")
        # Hop-by-hop headers go first, so that the guest cannot have one of ours dropped by naming it.
        headers = end_to_end(request, b"host", *(_COMPRESSION if reads_reply else ()))
        change = Substitution(self.gate.vault, endpoint, self.secure, request.method, path, headers)
        target = change.target()
        headers = downloads.without_own_login(self.gate, self.connection, headers, change)
        if body is None and change.wants_body and (body := await self._small_body(request)) is not None:
            body = change.body(body, header(request, b"content-type"))
        if body is not None:
            headers = [item for item in headers if item[0].lower() not in (*FRAMING_HEADERS, b"expect")]
            headers.append((b"Content-Length", b"%d" % len(body)))
        # Host comes from what was checked, however the guest spelled it.
        host = (format_host(endpoint.host) if endpoint.port == (443 if self.secure else 80) else str(endpoint)).encode()
        hop = WEBSOCKET_UPGRADE if header(request, b"upgrade") == b"websocket" else [] if self.is_origin else _CLOSE
        headers = [(b"Host", host), *headers, *hop]
        if reads_reply:
            headers.append((b"Accept-Encoding", b"identity"))
        if proxy:
            target, headers = b"http://" + host + target, headers + dialer.upstream_headers(proxy)
        self._report(change)
        await self.server.send(h11.Request(method=request.method, target=target, headers=headers))
        await self._exchange(body, Scrubber(echoes | change.built), reads_reply and request.method != b"HEAD", watch)

    def _report(self, change: Substitution) -> None:
        observer, endpoint = self.gate.observer, self.connection.endpoint
        observer.tally(endpoint).secrets |= change.used
        for name in change.withheld.keys() - change.used:
            observer.withheld(endpoint, name, change.withheld[name])

    async def _small_body(self, request: h11.Request) -> bytes | None:
        """Only one of a known size that is neither encoded nor covered by a checksum."""
        sealed = any(header(request, name) for name in (b"content-encoding", b"content-md5", b"content-digest"))
        if sealed or not 0 < int(header(request, b"content-length") or 0) <= MAX_BODY_BYTES:
            return None
        if self.client.state.they_are_waiting_for_100_continue:
            await self.client.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        async with asyncio.timeout(BODY_TIMEOUT):
            while isinstance(event := await self.client.receive(), h11.Data):
                body += event.data
        return bytes(body)

    async def _exchange(self, body: bytes | None, scrubber: Scrubber, must_read: bool, watch: Watch) -> None:
        """Both ways at once, since a server may answer before it has read the whole request."""
        uploading = asyncio.create_task(self._upload(body))
        downloading = asyncio.create_task(self._download(scrubber, must_read, watch, uploading))
        try:
            await asyncio.wait((uploading, downloading), return_when=asyncio.FIRST_COMPLETED)
            if not downloading.done():
                uploading.result()
            await downloading
        finally:
            for task in (uploading, downloading):
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _upload(self, body: bytes | None) -> None:
        with contextlib.suppress(ConnectionError):
            if body is not None:
                await self.server.send(h11.Data(body))
            while body is None and isinstance(event := await self._next_piece(), h11.Data):
                await self.server.send(event)
            await self.server.send(h11.EndOfMessage())

    async def _next_piece(self) -> object:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await self.client.receive()

    async def _download(self, scrubber: Scrubber, must_read: bool, watch: Watch, uploading: asyncio.Task[None]) -> None:
        endpoint = self.connection.endpoint
        try:
            while isinstance(head := await self.server.receive(), h11.InformationalResponse):
                if head.status_code == 101:
                    await uploading
                    return await self._switch(head, scrubber, must_read)
                await self.client.send(rewritten(head, scrubber, []))
            if head.status_code == 407 and self.connection.dialled.proxy:
                raise dialer.upstream_refusal(endpoint, 407)
            is_last = self.is_origin and (head.http_version < b"1.1" or b"close" in header(head, b"connection"))
            must_read &= head.status_code not in (204, 304)
            self.gate.tokens.learn_from_head(self.gate.policy.presets_for(endpoint), head)
            await pass_on(head, self.server, self.client, scrubber, must_read, _CLOSE * is_last, watch)
        except Unreadable as error:
            raise Unreachable(f"the reply from {endpoint} {error}") from None
        except (h11.RemoteProtocolError, ConnectionResetError):
            raise Unreachable(f"{endpoint} did not give a complete HTTP reply") from None

    async def _switch(self, head: h11.InformationalResponse, scrubber: Scrubber, must_read: bool) -> None:
        """Only after a real 101, and only to a WebSocket: any other protocol could name another host."""
        if header(head, b"upgrade") != b"websocket":
            raise Unreachable(f"{self.connection.endpoint} switched to a protocol other than WebSocket")
        await self.client.send(rewritten(head, scrubber, WEBSOCKET_UPGRADE))
        guest, server = (
            PrefixedStream(peer.duplex, peer.state.trailing_data[0]) for peer in (self.client, self.server)
        )
        await splice(guest, ScrubbedWebSocket(server, scrubber) if must_read else server)
