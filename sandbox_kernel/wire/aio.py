"""Channels for asyncio: the gateway's end of the stream."""

from __future__ import annotations

import asyncio
import contextlib
import io
import socket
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


class PrefixedStream:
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


_MAX_UNREAD = 128 << 20
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


class MuxConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_caller: bool) -> None:
        self._reader, self._writer = reader, writer
        self._mux = Mux(self._send, gateway=is_caller)
        self._is_closed = False

    def open(self, label: str) -> Channel:
        if self._is_closed:
            raise BrokenPipeError("the line is closed")
        return Channel(self._mux, self._mux.open(label.encode()), self._writer.drain)

    async def run(self, accept: Callable[[Channel, str], object]) -> None:
        """Until the other end hangs up, breaks the rules, or stops reading."""
        try:
            with contextlib.suppress(OSError, ProtocolError):
                while data := await self._reader.read(256 * 1024):
                    for state, label in self._mux.receive(data):
                        accept(Channel(self._mux, state, self._writer.drain), label.decode(errors="replace"))
                    if self._writer.transport.get_write_buffer_size() > _MAX_UNREAD:
                        break
                    await asyncio.sleep(0)  # a read that finds data waiting does not yield
        finally:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._mux.abort()
        self._writer.close()

    def _send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)


def keep_alive(writer: asyncio.StreamWriter) -> None:
    """So that a peer whose machine has gone is noticed within two minutes, and no router forgets a quiet one."""
    with contextlib.suppress(OSError, AttributeError):
        inner = writer.get_extra_info("socket")
        inner.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            inner.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def splice(one: Duplex, other: Duplex) -> None:
    """Until both have ended, or either breaks."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(copy_stream(one, other))
            group.create_task(copy_stream(other, one))
    except* OSError:
        pass


async def copy_stream(source: Duplex, sink: Duplex) -> None:
    while data := await source.read():
        await sink.write(data)
    sink.end()
