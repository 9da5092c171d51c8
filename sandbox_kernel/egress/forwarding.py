"""Carrying one HTTP request and its reply. Both are parsed and written anew, never passed on as they came.

Redirects are not followed: the client's next request gets its own decision.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import h11

from ..policy.hosts import format_host
from ..wire.aio import Primed
from ..wire.http import Peer
from . import downloads, replies, upstream
from .errors import Unreachable
from .gate import Connection, Gate
from .replies import UPGRADE, end_to_end, header
from .scrub import Scrubber
from .splice import splice
from .substitution import MAX_BODY_BYTES, Substitution
from .websockets import Scrubbed

BODY_TIMEOUT = 300
"""For each piece of a request's body, or for the whole of one that gets a secret."""
_CLOSE = [(b"Connection", b"close")]
_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")

Watch = Callable[[bytes], None] | None


@dataclass(frozen=True)
class Forwarder:
    gate: Gate
    client: Peer
    server: Peer
    connection: Connection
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
            headers = [item for item in headers if item[0].lower() not in (*replies.FRAMING, b"expect")]
            headers.append((b"Content-Length", b"%d" % len(body)))
        # Host comes from what was checked, however the guest spelled it.
        host = (format_host(endpoint.host) if endpoint.port == (443 if self.secure else 80) else str(endpoint)).encode()
        hop = UPGRADE if header(request, b"upgrade") == b"websocket" else [] if self.is_origin else _CLOSE
        headers = [(b"Host", host), *headers, *hop]
        if reads_reply:
            headers.append((b"Accept-Encoding", b"identity"))
        if proxy:
            target, headers = b"http://" + host + target, headers + upstream.headers(proxy)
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
                await self.client.send(replies.rewritten(head, scrubber, []))
            if head.status_code == 407 and self.connection.dialled.proxy:
                raise upstream.refusal(endpoint, 407)
            is_last = self.is_origin and (head.http_version < b"1.1" or b"close" in header(head, b"connection"))
            must_read &= head.status_code not in (204, 304)
            self.gate.tokens.learn_from_head(self.gate.policy.presets_for(endpoint), head)
            await replies.pass_on(head, self.server, self.client, scrubber, must_read, _CLOSE * is_last, watch)
        except replies.Unreadable as error:
            raise Unreachable(f"the reply from {endpoint} {error}") from None
        except (h11.RemoteProtocolError, ConnectionResetError):
            raise Unreachable(f"{endpoint} did not give a complete HTTP reply") from None

    async def _switch(self, head: h11.InformationalResponse, scrubber: Scrubber, must_read: bool) -> None:
        """Only after a real 101, and only to a WebSocket: any other protocol could name another host."""
        if header(head, b"upgrade") != b"websocket":
            raise Unreachable(f"{self.connection.endpoint} switched to a protocol other than WebSocket")
        await self.client.send(replies.rewritten(head, scrubber, UPGRADE))
        guest, server = (Primed(peer.duplex, peer.state.trailing_data[0]) for peer in (self.client, self.server))
        await splice(guest, Scrubbed(server, scrubber) if must_read else server)
