"""Just enough of ZeroMQ's wire protocol (ZMTP 3.0, RFC 23) to talk to a kernel over a channel.

A ZeroMQ library cannot: it needs a socket of its own, and takes in a whole message before its size can
be judged. This way the agent only copies bytes, and the channel's flow control reaches the kernel.
"""

from ...wire.aio import Channel
from ...wire.mux import ProtocolError
from .truncation import Skipped, TruncatedMessage

MAX_MESSAGE_BYTES = 64 << 20
MAX_FRAMES = 10_000

READ_AHEAD_BYTES, _FEW_FRAMES = 8192, 32
_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")


class ZmtpSocket:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._held = b""

    async def greet(self, kind: bytes) -> None:
        # The kernel sends a prompt for input to the identity that the request came from, on another socket.
        properties = ((b"Socket-Type", kind), (b"Identity", b"gateway" if kind == b"DEALER" else b""))
        ready = b"\x05READY" + b"".join(bytes([len(k)]) + k + len(v).to_bytes(4) + v for k, v in properties)
        await self.channel.write(_GREETING)
        theirs = await self.channel.read_exactly(len(_GREETING))
        if theirs[0] != 0xFF or theirs[10] < 3 or theirs[12:32] != _GREETING[12:32]:
            raise ProtocolError("the kernel does not speak ZMTP 3")
        await self.channel.write(_head(_COMMAND, len(ready)) + ready)
        await self._skip((await self._read_head())[1])
        if kind == b"SUB":
            await self.send([b"\x01"])

    async def send(self, frames: list[bytes]) -> None:
        last = len(frames) - 1
        await self.channel.write(
            b"".join(piece for i, frame in enumerate(frames) for piece in (_head(i < last, len(frame)), frame))
        )

    async def receive(self) -> list[bytes]:
        """Raises EOFError at the end, and Skipped after skipping a message."""
        self._held = self._held or await self.channel.read(READ_AHEAD_BYTES)
        if whole := self._take_whole():
            return whole
        frames: list[bytes] = []
        total = count = 0
        remains = None
        while True:
            flags, size = await self._read_head()
            if flags & _COMMAND:
                await self._skip(size)
                continue
            total, count = total + size, count + 1
            if total <= MAX_MESSAGE_BYTES and count <= MAX_FRAMES:
                frames.append(await self._read(size))
            else:
                remains = remains or TruncatedMessage()
                await self._skip(size, remains)
            if not flags & _MORE:
                if remains:
                    raise Skipped(frames, remains)
                return frames

    def _take_whole(self) -> list[bytes] | None:
        """A short message that has all come, as most have, without a wait for each frame."""
        data, at = self._held, 0
        frames: list[bytes] = []
        while at + 2 <= len(data) and not (flags := data[at]) & _COMMAND and len(frames) < _FEW_FRAMES:
            start = at + (9 if flags & _LONG else 2)
            at = start + int.from_bytes(data[at + 1 : start])
            if at > len(data):
                break
            frames.append(data[start:at])
            if not flags & _MORE:
                self._held = data[at:]
                return frames
        return None

    async def _read(self, size: int) -> bytes:
        held, self._held = self._held[:size], self._held[size:]
        return await self.channel.read_exactly(size, held)

    async def _read_head(self) -> tuple[int, int]:
        flags, size = await self._read(2)
        if flags & _LONG:
            size = int.from_bytes(bytes([size]) + await self._read(7))
        return flags, size

    async def _skip(self, size: int, remains: TruncatedMessage | None = None) -> None:
        while size:
            piece = await self._read(min(size, 65536))
            size -= len(piece)
            if remains:
                remains.add(piece)


def _head(flags: int, size: int) -> bytes:
    return bytes([flags, size]) if size < 256 else bytes([flags | _LONG]) + size.to_bytes(8)
