"""Byte streams for asyncio: sockets, the channels of a mux, and copying between any two of them."""

import asyncio
import contextlib
import io
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

from . import records
from .mux import ChannelState, Mux, ProtocolError

_READ_BYTES = 256 * 1024
_MAX_WRITE_BUFFER = 128 << 20
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


class Duplex(Protocol):
    """A two-way byte stream. One task may read while another writes."""

    async def read(self) -> bytes:
        """Wait for data and return it. Return b"" at the end. Raise OSError if the stream breaks."""

    async def write(self, data: bytes) -> None:
        """Send the data, waiting while the other side is behind. Raise OSError if the stream is closed."""

    def end(self) -> None:
        """Close the sending direction. Reading still works."""

    def close(self) -> None:
        """Close both directions, after what has been written is sent."""

    def abort(self) -> None:
        """Close both directions at once, and drop what has not been sent."""


class SocketDuplex:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        return await self._reader.read(_READ_BYTES)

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
    """A duplex whose first read returns `prefix`: bytes that were read from it earlier."""

    def __init__(self, inner: Duplex, prefix: bytes) -> None:
        self._inner = inner
        self._prefix = prefix
        self.write = inner.write
        self.end = inner.end
        self.close = inner.close
        self.abort = inner.abort

    async def read(self) -> bytes:
        prefix = self._prefix
        self._prefix = b""
        return prefix or await self._inner.read()


class Channel:
    """One channel of a mux, as a duplex. `drain` waits until the underlying stream has room."""

    def __init__(self, mux: Mux, state: ChannelState, drain: Callable[[], Awaitable[None]]) -> None:
        self._mux = mux
        self._state = state
        self._drain = drain
        self._changed = asyncio.Event()
        self._write_lock = asyncio.Lock()
        self._buffer = memoryview(b"")
        state.wake = self._changed.set

    async def read(self, limit: int = 1 << 20) -> bytes:
        """Return at most `limit` bytes, or b"" at the end."""
        while not self._buffer:
            data = self._mux.read(self._state)
            if data is None:
                await self._wait_for_change()
            elif len(data) <= limit:
                return data
            else:
                self._buffer = memoryview(data)
        part = bytes(self._buffer[:limit])
        self._buffer = self._buffer[limit:]
        return part

    async def read_exactly(self, size: int, prefix: bytes = b"") -> bytes:
        """Return `size` bytes, of which `prefix` has been read already. Raise EOFError if the channel ends first."""
        if len(prefix) == size:
            return prefix
        whole = io.BytesIO()  # unlike a bytearray, it becomes bytes with no copy
        whole.write(prefix)
        while missing := size - whole.tell():
            part = await self.read(missing)
            if not part:
                raise EOFError
            if len(part) == size:
                return part
            whole.write(part)
        return whole.getvalue()

    async def read_record(self) -> tuple[int, bytes]:
        """Return the next record's kind and body. Raise EOFError at the end, and ProtocolError if it is too long."""
        kind, size = records.HEADER.unpack(await self.read_exactly(records.HEADER.size))
        if size > records.MAX_FROM_GUEST:
            raise ProtocolError(f"a record has {size} bytes, and the limit is {records.MAX_FROM_GUEST}")
        return kind, await self.read_exactly(size)

    async def write(self, data: bytes) -> None:
        """Send all the data. Writes from several tasks do not interleave."""
        rest = memoryview(data)
        async with self._write_lock:
            while rest:
                sent = self._mux.write(self._state, rest)
                rest = rest[sent:]
                if sent:
                    await self._drain()
                else:
                    await self._wait_for_change()

    async def closed(self) -> None:
        """Wait until either end closes the channel."""
        while not self._state.closed:
            await self._wait_for_change()

    async def ended(self) -> None:
        """Wait until the other end has finished sending. Some of its data may still be unread."""
        while not self._state.ended:
            await self._wait_for_change()

    def end(self) -> None:
        self._mux.end(self._state)

    def close(self) -> None:
        self._mux.close(self._state)

    abort = close

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class MuxConnection:
    """Channels on a socket between a user's gateway (the caller) and a shared gateway."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_caller: bool) -> None:
        self._reader = reader
        self._writer = writer
        self._mux = Mux(self._send, gateway=is_caller)
        self._is_closed = False

    def open(self, label: str) -> Channel:
        if self._is_closed:
            raise BrokenPipeError("the connection is closed")
        return Channel(self._mux, self._mux.open(label.encode()), self._writer.drain)

    async def run(self, accept: Callable[[Channel, str], object]) -> None:
        """Receive frames, and call `accept` with each channel that the other end opens, and its label.

        Close the connection and return when the other end disconnects, breaks the protocol, or stops reading.
        """
        with contextlib.closing(self), contextlib.suppress(OSError, ProtocolError):
            while data := await self._reader.read(_READ_BYTES):
                for state, label in self._mux.receive(data):
                    accept(Channel(self._mux, state, self._writer.drain), label.decode(errors="replace"))
                if self._writer.transport.get_write_buffer_size() > _MAX_WRITE_BUFFER:
                    break
                await asyncio.sleep(0)  # a read that finds data waiting does not yield to other tasks

    def close(self) -> None:
        self._is_closed = True
        self._mux.abort()
        self._writer.close()

    def _send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)


def keep_alive(writer: asyncio.StreamWriter) -> None:
    """Turn on TCP keepalive, so that a dead peer is noticed within two minutes and no router drops a quiet one."""
    with contextlib.suppress(OSError, AttributeError):
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def splice(one: Duplex, other: Duplex) -> None:
    """Copy bytes both ways until both streams have ended, or either breaks. The caller closes them."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(copy_stream(one, other))
            group.create_task(copy_stream(other, one))
    except* OSError:
        pass


async def copy_stream(source: Duplex, sink: Duplex) -> None:
    """Copy bytes until the source ends, and then end the sink."""
    while data := await source.read():
        await sink.write(data)
    sink.end()
