"""Forwards one HTTP request and its reply, adding secrets to the request and scrubbing them from the reply.

- Both are parsed and written again, never passed on as they came.
- Redirects are not followed: the client's next request gets its own decision.
- A host that only a preset allows gets only downloads, as `policy/downloads.py` defines them.
"""

import asyncio
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import h11

from ..policy import downloads
from ..policy.hosts import format_host
from ..wire.aio import splice
from ..wire.http import FRAMING_HEADERS, WEBSOCKET_UPGRADE, Headers, HttpPeer, ResponseHead, header
from . import dialer
from .dialer import Blocked, Unreachable
from .gate import EgressConnection, Gate
from .presets import STAND_IN_TOKEN
from .scrub import ScrubbedWebSocket, Scrubber
from .vault import MAX_BODY_BYTES, MIRROR_CREDENTIALS, Substitution

BODY_TIMEOUT = 300
"""Seconds allowed for each piece of a request's body, or for the whole of a body that may get a secret."""
QUERY_TIMEOUT = 60
_DRAIN_SECONDS = 5
_MAX_PIECE_BYTES = 256 * 1024
_MAX_EXPANSION = 200
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_CLOSE = [(b"Connection", b"close")]
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")
_BodyWatcher = Callable[[bytes], None] | None


async def _check_download(
    gate: Gate, connection: EgressConnection, client: HttpPeer, request: h11.Request, target: bytes
) -> bytes | None:
    """Raise Blocked unless the request is a download, or the user allows it.

    Return the request's body if it had to be read for the check, and otherwise None.
    """
    endpoint = connection.endpoint
    if not gate.check_upload(connection):
        return None
    headers = {name: header(request, name) for name, _ in request.headers}
    try:
        query = downloads.check_head(request.method, target, headers, gate.policy.presets_for(endpoint))
    except downloads.NotADownload as error:
        if denial := await gate.ask_for_upload(connection, str(error)):
            await _drain(client)
            raise Blocked(denial) from None
        return None
    if query is None:
        return None
    await client.send_continue()
    async with gate.query_slots, asyncio.timeout(QUERY_TIMEOUT):
        body = await client.body(downloads.MAX_QUERY_BYTES)
    try:
        downloads.check_body(query, body, header(request, b"content-encoding"))
    except downloads.NotADownload as error:
        if body:
            denial = await gate.ask_for_upload(connection, str(error))
        else:  # a body that was only partly read cannot be sent on, so the user is not asked about it
            denial = gate.check_upload(connection, str(error))
        if denial:
            await _drain(client)
            raise Blocked(denial) from None
    return body


def _prepare_headers(gate: Gate, connection: EgressConnection, sent: Headers, substitution: Substitution) -> Headers:
    """Return the headers to send, with the user's secrets put in.

    On a download-only host, any login that the guest supplied itself is removed, and the user is told. The request goes
    on without it, since a public file is still served.
    """
    endpoint = connection.endpoint
    presets = gate.policy.presets_for(endpoint)
    headers = substitution.headers(sent)
    denial = gate.check_upload(connection, "the code's own login")
    if denial is None or gate.may_hold_unseen_tokens(presets):
        return headers
    kept: Headers = []
    has_lost_login = False
    for name, value in headers:
        is_from_user = (name, value) not in sent or (
            MIRROR_CREDENTIALS in substitution.used and name.lower() == b"authorization"
        )
        if is_from_user or downloads.is_download_header(name.lower()):
            kept.append((name, value))
            continue
        parts = [part.strip() for part in value.split(b";")] if name.lower() == b"cookie" else [value]
        if issued := [part for part in parts if gate.tokens.has(presets, (name, part))]:
            kept.append((name, b"; ".join(issued)))
        is_login = downloads.is_login_header(name.lower()) and value not in (b"", STAND_IN_TOKEN.encode())
        if is_login and issued != parts:
            has_lost_login = True
    if has_lost_login and not substitution.withheld:
        gate.observer.refused(endpoint, denial)
    return kept


async def _drain(client: HttpPeer) -> None:
    """Read and drop the rest of the request. A client that is disconnected while it sends never sees the refusal."""
    with contextlib.suppress(TimeoutError, h11.RemoteProtocolError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while client.state.their_state is h11.SEND_BODY and not client.state.they_are_waiting_for_100_continue:
                await client.receive()


class _Unscrubbable(Exception):
    """A reply's body cannot be scrubbed. The message completes the sentence "The reply ..."."""


def _end_to_end_headers(message: h11.Request | ResponseHead, *extra: bytes) -> Headers:
    """Return the message's headers without the hop-by-hop ones, and without those named in `extra`."""
    listed = (word.strip() for word in header(message, b"connection").split(b","))
    dropped = ({*_HOP_BY_HOP, *listed} - FRAMING_HEADERS) | set(extra)
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def _scrubbed_head(
    head: ResponseHead, scrubber: Scrubber, extra: Headers, dropped: Iterable[bytes] = ()
) -> ResponseHead:
    """Return a reply's head with secrets scrubbed, the `dropped` headers removed, and `extra` added."""
    headers = [
        (scrubber.scrub(name), value if name.lower() in FRAMING_HEADERS else scrubber.scrub(value))
        for name, value in _end_to_end_headers(head, *dropped)
    ]
    return type(head)(status_code=head.status_code, headers=[*headers, *extra], reason=scrubber.scrub(head.reason))


async def _send_reply(
    head: h11.Response,
    server: HttpPeer,
    client: HttpPeer,
    scrubber: Scrubber,
    must_scrub: bool,
    extra: Headers,
    watch: _BodyWatcher,
) -> None:
    """Send a reply on to the client. `watch` is given each piece of the body first.

    With `must_scrub`, the body is scrubbed. One that is compressed, although we asked for no compression, is
    decompressed or else refused.
    """
    encoding = header(head, b"content-encoding") if must_scrub else b""
    decompressor = None if encoding in (b"", b"identity") else _Decompressor(encoding)
    await client.send(
        _scrubbed_head(head, scrubber, extra, (b"content-encoding", *FRAMING_HEADERS) if decompressor else ())
    )
    while isinstance(event := await server.receive(), h11.Data):
        pieces = decompressor.pieces(event.data) if decompressor else (event.data,)
        for piece in pieces:
            if watch:
                watch(piece)
            safe = scrubber.feed(piece) if must_scrub else piece
            if safe:
                await client.send(h11.Data(safe))
    if rest := scrubber.flush():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())


class _Decompressor:
    """Decompresses a body in pieces of limited size, and refuses one that expands too much."""

    def __init__(self, encoding: bytes) -> None:
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise _Unscrubbable("is compressed in a way that cannot be checked for secrets")
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._bytes_left = 64 << 20
        self._may_lack_header = encoding == b"deflate"

    def pieces(self, data: bytes) -> Iterator[bytes]:
        if self._may_lack_header and data[0] & 15 != zlib.DEFLATED:  # some servers leave zlib's header off
            self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)
        self._may_lack_header = False
        self._bytes_left += _MAX_EXPANSION * len(data)
        while True:
            if self._zlib.eof:  # gzip files may follow one another
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._zlib.decompress(data, _MAX_PIECE_BYTES)
            except zlib.error:
                raise _Unscrubbable("has broken compression") from None
            self._bytes_left -= len(piece)
            if self._bytes_left < 0:
                raise _Unscrubbable(f"unpacks to more than {_MAX_EXPANSION} times its size")
            yield piece
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if not data and (self._zlib.eof or len(piece) < _MAX_PIECE_BYTES):
                return


@dataclass(frozen=True)
class Forwarder:
    """Forwards requests from a guest's program (`client`) over one connection to a `server`."""

    gate: Gate
    client: HttpPeer
    server: HttpPeer
    connection: EgressConnection
    secure: bool
    """Whether the connection to the server uses TLS."""
    is_origin: bool
    """Whether the client thinks that we are the server, not a proxy. Both connections then stay open together."""

    async def forward(self, request: h11.Request, path: bytes) -> None:
        """Forward the request, whose head has been read, and then its reply. `path` includes the query.

        Raise Blocked or Unreachable, or ValueError for a request that must not be sent.
        """
        endpoint = self.connection.endpoint
        proxy = self.connection.dialled.proxy
        body = await _check_download(self.gate, self.connection, self.client, request, path)
        secret_forms = self.gate.vault.to_scrub(endpoint)
        watch = self.gate.tokens.body_reader(self.gate.policy.presets_for(endpoint), request.method, path)
        reads_reply = bool(secret_forms or watch)
        if secret_forms and request.method == b"TRACE":
            raise ValueError("TRACE would send a secret back")
        # Hop-by-hop headers are removed first, so that the guest cannot have one of ours removed by naming it.
        headers = _end_to_end_headers(request, b"host", *(_COMPRESSION if reads_reply else ()))
        substitution = Substitution(self.gate.vault, endpoint, self.secure, request.method, path, headers)
        target = substitution.target()
        headers = _prepare_headers(self.gate, self.connection, headers, substitution)
        if body is None and substitution.wants_body:
            body = await self._read_small_body(request)
            if body is not None:
                body = substitution.body(body, header(request, b"content-type"))
        if body is not None:
            headers = [item for item in headers if item[0].lower() not in (*FRAMING_HEADERS, b"expect")]
            headers.append((b"Content-Length", b"%d" % len(body)))
        # Host comes from the endpoint that was checked, however the guest spelled it.
        default_port = 443 if self.secure else 80
        host = (format_host(endpoint.host) if endpoint.port == default_port else str(endpoint)).encode()
        headers = [(b"Host", host), *headers]
        if header(request, b"upgrade") == b"websocket":
            headers += WEBSOCKET_UPGRADE
        elif not self.is_origin:
            headers += _CLOSE
        if reads_reply:
            headers.append((b"Accept-Encoding", b"identity"))
        if proxy:
            target = b"http://" + host + target
            headers += dialer.upstream_headers(proxy)
        self._report(substitution)
        await self.server.send(h11.Request(method=request.method, target=target, headers=headers))
        scrubber = Scrubber(secret_forms | substitution.basic_tokens)
        await self._exchange(body, scrubber, reads_reply and request.method != b"HEAD", watch)

    def _report(self, substitution: Substitution) -> None:
        """Tell the observer which secrets were used, and which were withheld."""
        observer = self.gate.observer
        endpoint = self.connection.endpoint
        observer.traffic_count(endpoint).secrets |= substitution.used
        for name in substitution.withheld.keys() - substitution.used:
            observer.withheld(endpoint, name, substitution.withheld[name])

    async def _read_small_body(self, request: h11.Request) -> bytes | None:
        """Read the body if it can be changed: it is small, of a known size, not encoded, and has no checksum."""
        is_sealed = any(header(request, name) for name in (b"content-encoding", b"content-md5", b"content-digest"))
        if is_sealed or not 0 < int(header(request, b"content-length") or 0) <= MAX_BODY_BYTES:
            return None
        await self.client.send_continue()
        async with asyncio.timeout(BODY_TIMEOUT):
            return await self.client.body(MAX_BODY_BYTES)

    async def _exchange(self, body: bytes | None, scrubber: Scrubber, must_scrub: bool, watch: _BodyWatcher) -> None:
        """Send the body and receive the reply at once, since a server may answer before it has read it all."""
        uploading = asyncio.create_task(self._upload(body))
        downloading = asyncio.create_task(self._download(scrubber, must_scrub, watch, uploading))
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
            else:
                while isinstance(event := await self._next_piece(), h11.Data):
                    await self.server.send(event)
            await self.server.send(h11.EndOfMessage())

    async def _next_piece(self) -> object:
        async with asyncio.timeout(BODY_TIMEOUT):
            return await self.client.receive()

    async def _download(
        self, scrubber: Scrubber, must_scrub: bool, watch: _BodyWatcher, uploading: asyncio.Task[None]
    ) -> None:
        endpoint = self.connection.endpoint
        try:
            while isinstance(head := await self.server.receive(), h11.InformationalResponse):
                if head.status_code == 101:
                    await uploading
                    return await self._switch_to_websocket(head, scrubber, must_scrub)
                await self.client.send(_scrubbed_head(head, scrubber, []))
            if head.status_code == 407 and self.connection.dialled.proxy:
                raise dialer.upstream_refusal(endpoint, 407)
            is_last = self.is_origin and (head.http_version < b"1.1" or b"close" in header(head, b"connection"))
            must_scrub &= head.status_code not in (204, 304)
            self.gate.tokens.learn_from_head(self.gate.policy.presets_for(endpoint), head)
            await _send_reply(head, self.server, self.client, scrubber, must_scrub, _CLOSE if is_last else [], watch)
        except _Unscrubbable as error:
            raise Unreachable(f"the reply from {endpoint} {error}") from None
        except (h11.RemoteProtocolError, ConnectionResetError):
            raise Unreachable(f"{endpoint} did not give a complete HTTP reply") from None

    async def _switch_to_websocket(self, head: h11.InformationalResponse, scrubber: Scrubber, must_scrub: bool) -> None:
        """Copy bytes both ways after a 101. Only WebSocket is allowed: another protocol could name another host."""
        if header(head, b"upgrade") != b"websocket":
            raise Unreachable(f"{self.connection.endpoint} switched to a protocol other than WebSocket")
        await self.client.send(_scrubbed_head(head, scrubber, WEBSOCKET_UPGRADE))
        server = self.server.detach()
        await splice(self.client.detach(), ScrubbedWebSocket(server, scrubber) if must_scrub else server)
