"""TLS on any duplex."""

import contextlib
import functools
import ssl
from collections.abc import Callable
from typing import TypeVar

from ..policy.hosts import Host
from ..wire.aio import Duplex

T = TypeVar("T")

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
"""A fatal TLS alert, for a client that has sent only its hello."""


@functools.lru_cache(16)
def client_context(roots: str | None) -> ssl.SSLContext:
    """Return a context that trusts only `roots`, or with None verifies nothing. The first call blocks."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if roots is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as curl does, for a company's intermediate CA
    for certificate in filter(str.strip, roots.split("-----BEGIN")):
        with contextlib.suppress(ssl.SSLError):
            context.load_verify_locations(cadata=f"-----BEGIN{certificate}")
    return context


class TlsDuplex:
    def __init__(self, inner: Duplex, context: ssl.SSLContext, server: Host | None) -> None:
        """`server` is the host to verify, or None to act as the server. Call `handshake` first."""
        self._inner = inner
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        name = None if server is None else str(server)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, name)
        self._has_ended = False
        self.close = inner.close
        self.abort = inner.abort

    async def handshake(self) -> None:
        await self._until_done(self._tls.do_handshake)

    async def read(self) -> bytes:
        try:
            parts = [await self._until_done(lambda: self._tls.read(1 << 16))]
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):  # HTTP's own framing shows whether it was cut short
            return b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while parts[-1] and self._incoming.pending:
                parts.append(self._tls.read(1 << 16))
        return b"".join(parts)

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    def end(self) -> None:
        """End the underlying stream. Nothing more is sent after this, not even TLS's own close_notify."""
        self._has_ended = True
        self._inner.end()

    async def send_close_notify(self) -> None:
        """End the TLS session. Without this, a client thinks that a reply with no length was truncated."""
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _until_done(self, step: Callable[[], T]) -> T:
        """Repeat a TLS operation, reading more from the stream each time that it needs more."""
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                await self._flush()
                data = await self._inner.read()
                if data:
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                await self._flush()
                return result

    async def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self._has_ended:
            await self._inner.write(data)
