"""A request's body, taken from the client no faster than it is used."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tornado.httputil import HTTPHeaders

from sandbox_kernel.api.operation import MAX_REQUEST_BYTES, too_large
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.text import quoted

_LINGER = 5


class Body:
    def __init__(self, headers: HTTPHeaders) -> None:
        self._headers = headers
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(8)
        self._is_wanted = True
        self.arrived = asyncio.Event()
        """Set once all of it has. Never, if the client hangs up sooner."""

    async def add(self, chunk: bytes) -> None:
        if self._is_wanted and chunk:
            await self._chunks.put(chunk)

    async def end(self) -> None:
        self.arrived.set()
        if self._is_wanted:
            await self._chunks.put(b"")

    def check(self) -> None:
        """To take either of these for the bytes themselves would spoil a file."""
        if (coding := self._headers.get("Content-Encoding", "identity")).lower() != "identity":
            raise SandboxError("bad_encoding", f"The body is encoded with {quoted(coding)}.", "Send it as it is.")
        if "Content-Range" in self._headers:
            raise SandboxError("bad_request", "A body cannot be sent in ranges.", "Send it whole.")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._chunks.get():
            yield chunk

    async def whole(self) -> bytes:
        data = bytearray()
        async for chunk in self:
            data += chunk
            if len(data) > MAX_REQUEST_BYTES:
                raise too_large()
        return bytes(data)

    def discard(self) -> None:
        self._is_wanted = False
        while not self._chunks.empty():
            self._chunks.get_nowait()

    async def linger(self) -> None:
        """Closing on a client that is still sending resets the connection, and it may never see our answer."""
        self.discard()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.arrived.wait(), _LINGER)
