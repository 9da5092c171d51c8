"""Just enough of ZeroMQ's wire protocol (ZMTP 3.0, RFC 23) to talk to a kernel over a channel.

A ZeroMQ library would need a socket of its own, and would read a whole message before we could check its size.
With this module the guest agent only copies bytes, and the channel's flow control slows the kernel down.
"""

from ...wire.aio import Channel
from ...wire.mux import ProtocolError
from .messages import Skipped, TruncatedMessage

MAX_MESSAGE_BYTES = 64 << 20
MAX_FRAMES = 10_000

READ_AHEAD_BYTES = 8192
"""A message within this size and _FAST_PATH_FRAMES is not checked against the limits, so both must be below them."""
_FAST_PATH_FRAMES = 32
_MORE, _LONG, _COMMAND = 1, 2, 4  # the flags of a frame
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")


class ZmtpSocket:
    """Our end of one ZeroMQ connection to a kernel. Call `greet` first."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._buffer = b""

    async def greet(self, kind: bytes) -> None:
        """Do the handshake for a socket of this type, such as b"DEALER". A SUB socket subscribes to every topic."""
        # The kernel sends a prompt for input to the identity that the request came from, on another socket.
        properties = ((b"Socket-Type", kind), (b"Identity", b"gateway" if kind == b"DEALER" else b""))
        ready = b"\x05READY"
        for name, value in properties:
            ready += bytes([len(name)]) + name + len(value).to_bytes(4) + value
        await self.channel.write(_GREETING)
        greeting = await self.channel.read_exactly(len(_GREETING))
        if greeting[0] != 0xFF or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
            raise ProtocolError("the kernel does not speak ZMTP 3")
        await self.channel.write(_head(_COMMAND, len(ready)) + ready)
        _, size = await self._read_head()
        await self._skip(size)  # the kernel's READY
        if kind == b"SUB":
            await self.send([b"\x01"])

    async def send(self, frames: list[bytes]) -> None:
        pieces: list[bytes] = []
        for number, frame in enumerate(frames, 1):
            flags = _MORE if number < len(frames) else 0
            pieces += (_head(flags, len(frame)), frame)
        await self.channel.write(b"".join(pieces))

    async def receive(self) -> list[bytes]:
        """Return the next message's frames. Raise EOFError at the end, and Skipped for a message that is too large."""
        self._buffer = self._buffer or await self.channel.read(READ_AHEAD_BYTES)
        if whole := self._take_buffered_message():
            return whole
        frames: list[bytes] = []
        total = 0
        count = 0
        truncated = None
        while True:
            flags, size = await self._read_head()
            if flags & _COMMAND:
                await self._skip(size)
                continue
            total += size
            count += 1
            if total <= MAX_MESSAGE_BYTES and count <= MAX_FRAMES:
                frames.append(await self._read(size))
            else:
                truncated = truncated or TruncatedMessage()
                await self._skip(size, truncated)
            if not flags & _MORE:
                if truncated:
                    raise Skipped(frames, truncated)
                return frames

    def _take_buffered_message(self) -> list[bytes] | None:
        """Take a short message from the buffer if all of it is there. Most are, and this avoids an await per frame."""
        data = self._buffer
        offset = 0
        frames: list[bytes] = []
        while offset + 2 <= len(data) and len(frames) < _FAST_PATH_FRAMES:
            flags = data[offset]
            start = offset + (9 if flags & _LONG else 2)
            offset = start + int.from_bytes(data[offset + 1 : start])
            if flags & _COMMAND or offset > len(data):
                break
            frames.append(data[start:offset])
            if not flags & _MORE:
                self._buffer = data[offset:]
                return frames
        return None

    async def _read(self, size: int) -> bytes:
        prefix = self._buffer[:size]
        self._buffer = self._buffer[size:]
        return await self.channel.read_exactly(size, prefix)

    async def _read_head(self) -> tuple[int, int]:
        """Return the next frame's flags and size."""
        flags, size = await self._read(2)
        if flags & _LONG:
            size = int.from_bytes(bytes([size]) + await self._read(7))
        return flags, size

    async def _skip(self, size: int, truncated: TruncatedMessage | None = None) -> None:
        """Read and drop `size` bytes, and give each piece to `truncated` if it is set."""
        while size:
            piece = await self._read(min(size, 65536))
            size -= len(piece)
            if truncated:
                truncated.add(piece)


def _head(flags: int, size: int) -> bytes:
    return bytes([flags, size]) if size < 256 else bytes([flags | _LONG]) + size.to_bytes(8)
