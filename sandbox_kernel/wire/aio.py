"""Channels for asyncio: the gateway's end of the stream."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Awaitable, Callable
from typing import Protocol

from . import records
from .mux import ChannelState, Mux, ProtocolError


class Duplex(Protocol):
    """Bytes both ways. `read` gives b"" at the end; `write` waits for room, or raises OSError."""

    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...

    def end(self) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None:
        """Close without sending what is still waiting."""


class SocketDuplex:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        return await self._reader.read(256 * 1024)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def end(self) -> None:
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()


class Primed:
    """A duplex from which some bytes have been read already, and are to be read again."""

    def __init__(self, inner: Duplex, first: bytes) -> None:
        self._read, self._first = inner.read, first
        self.write, self.end, self.close, self.abort = inner.write, inner.end, inner.close, inner.abort

    async def read(self) -> bytes:
        first, self._first = self._first, b""
        return first or await self._read()


class Channel:
    def __init__(self, mux: Mux, state: ChannelState, drain: Callable[[], Awaitable[None]]) -> None:
        self._mux = mux
        self._state = state
        self._drain = drain
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self._held = memoryview(b"")
        state.wake = self._changed.set

    async def read(self, most: int = 1 << 20) -> bytes:
        while not self._held:
            data = self._mux.read(self._state)
            if data is None:
                await self._change()
            elif len(data) <= most:
                return data
            else:
                self._held = memoryview(data)
        part, self._held = self._held[:most], self._held[most:]
        return bytes(part)

    async def read_exactly(self, size: int, first: bytes = b"") -> bytes:
        """`first` is what has been read of it already. Raises EOFError if the channel ends too soon."""
        if len(first) == size:
            return first
        whole = io.BytesIO()  # unlike a bytearray, it becomes bytes with no copy
        whole.write(first)
        while missing := size - whole.tell():
            part = await self.read(missing)
            if not part:
                raise EOFError
            if len(part) == size:
                return part
            whole.write(part)
        return whole.getvalue()

    async def read_record(self) -> tuple[int, bytes]:
        kind, size = records.HEADER.unpack(await self.read_exactly(records.HEADER.size))
        if size > records.MAX_FROM_GUEST:
            raise ProtocolError(f"a record has {size} bytes, and the limit is {records.MAX_FROM_GUEST}")
        return kind, await self.read_exactly(size)

    async def write(self, data: bytes) -> None:
        """Writes from several tasks do not interleave."""
        rest = memoryview(data)
        async with self._writing:
            while rest:
                sent = self._mux.write(self._state, rest)
                rest = rest[sent:]
                await (self._drain() if sent else self._change())

    async def closed(self) -> None:
        """Wait until either end closes the channel."""
        while not self._state.closed:
            await self._change()

    async def ended(self) -> None:
        """Wait until the other end has sent all that it will, read or not."""
        while not self._state.ended:
            await self._change()

    def end(self) -> None:
        self._mux.end(self._state)

    def close(self) -> None:
        self._mux.close(self._state)

    abort = close

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
