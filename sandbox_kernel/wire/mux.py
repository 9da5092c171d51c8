"""Many channels on one byte stream, as a state machine with no I/O.

A frame is a kind (1 byte), a channel (4) and a payload length (4), big-endian, and then the payload.

Rules that both ends keep:
- The gateway opens odd channels and the agent even ones, each in rising order.
- A channel has at most WINDOW unacknowledged bytes in flight each way, so a reader that falls behind
  stalls its own channel and no other, and memory is bounded by WINDOW times the number of channels.
- END closes one direction and CLOSE both. Frames for a closed channel were in flight, and are dropped.
- Anything else that breaks the rules raises ProtocolError, after which the stream is useless.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable

OPEN, DATA, CREDIT, END, CLOSE = range(1, 6)
HEADER = struct.Struct(">BII")
MAX_PAYLOAD = 128 * 1024
MAX_LABEL = 1024
WINDOW = 512 * 1024
MAX_PEER_CHANNELS = 256


class ProtocolError(Exception):
    """The other end broke the rules of the stream."""


class ChannelState:
    def __init__(self, number: int) -> None:
        self.number = number
        self.inbox: deque[bytes] = deque()
        self.may_send = WINDOW
        self.may_receive = WINDOW
        self.unacknowledged = 0
        self.ended = False
        """Nothing more will arrive, though the inbox may still hold data."""
        self.sent_end = False
        self.closed = False
        """Nothing more can be sent, nor will arrive."""
        self.wake: Callable[[], None] = lambda: None
        """Called after each change that a reader or a writer may be waiting for."""


class Mux:
    """One end of the stream. `send` is given each outgoing frame, and must not call back."""

    def __init__(self, send: Callable[[bytes], object], *, gateway: bool) -> None:
        self._send = send
        self._next = 1 if gateway else 2
        self._last_of_peer = 0
        self._open_by_peer = 0
        self._channels: dict[int, ChannelState] = {}
        self._unfinished = b""

    def open(self, label: bytes) -> ChannelState:
        channel = self._channels[self._next] = ChannelState(self._next)
        self._next += 2
        self._frame(OPEN, channel.number, label)
        return channel

    def write(self, channel: ChannelState, data: memoryview) -> int:
        """Send what the window has room for, in one frame at most, and return how much that was."""
        if channel.closed or channel.sent_end:
            raise BrokenPipeError("the channel is closed")
        size = min(len(data), channel.may_send, MAX_PAYLOAD)
        if size:
            channel.may_send -= size
            self._frame(DATA, channel.number, data[:size])
        return size

    def read(self, channel: ChannelState) -> bytes | None:
        """Some data, b"" at the end, or None if the reader has to wait."""
        if not channel.inbox:
            return b"" if channel.ended else None
        data = channel.inbox.popleft()
        channel.unacknowledged += len(data)
        if channel.unacknowledged >= WINDOW // 4 and not channel.ended:
            self._frame(CREDIT, channel.number, channel.unacknowledged.to_bytes(4, "big"))
            channel.may_receive += channel.unacknowledged
            channel.unacknowledged = 0
        return data

    def end(self, channel: ChannelState) -> None:
        if not channel.closed:
            self._frame(END, channel.number)
            channel.sent_end = True
            channel.wake()

    def close(self, channel: ChannelState) -> None:
        if not channel.closed:
            self._frame(CLOSE, channel.number)
            self._shut(channel)
        if self._channels.pop(channel.number, None) and self._is_peers(channel.number):
            self._open_by_peer -= 1

    def abort(self) -> None:
        """The stream is gone: shut every channel."""
        for channel in list(self._channels.values()):
            self._shut(channel)

    def receive(self, data: bytes) -> list[tuple[ChannelState, bytes]]:
        """Take in bytes, and return the channels that the peer opened, with their labels.

        Each counts against MAX_PEER_CHANNELS until this end closes it, whatever the peer does.
        """
        data, at = self._unfinished + data, 0
        opened = []
        while len(data) - at >= HEADER.size:
            kind, number, size = HEADER.unpack_from(data, at)
            _check_header(kind, size)
            end = at + HEADER.size + size
            if len(data) < end:
                break
            payload, at = data[end - size : end], end
            if kind != OPEN:
                self._deliver(kind, number, payload)
            elif channel := self._accept(number):
                opened.append((channel, payload))
        self._unfinished = data[at:]
        return opened

    def _accept(self, number: int) -> ChannelState | None:
        if not self._is_peers(number) or number <= self._last_of_peer:
            raise ProtocolError(f"channel {number} was opened out of turn")
        self._last_of_peer = number
        if self._open_by_peer >= MAX_PEER_CHANNELS:
            self._frame(CLOSE, number)
            return None
        self._open_by_peer += 1
        channel = self._channels[number] = ChannelState(number)
        return channel

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        channel = self._channels.get(number)
        if channel is None or channel.closed:
            if not 0 < number <= (self._last_of_peer if self._is_peers(number) else self._next - 2):
                raise ProtocolError(f"channel {number} was never opened")
            return
        if kind == CLOSE:
            self._shut(channel)
            return
        if kind == END:
            channel.ended = True
        elif kind == CREDIT:
            channel.may_send += int.from_bytes(payload, "big")
            if channel.may_send > WINDOW:
                raise ProtocolError("more data was acknowledged than was sent")
        else:
            if channel.ended:
                raise ProtocolError("data was sent after a channel's end")
            channel.may_receive -= len(payload)
            if channel.may_receive < 0:
                raise ProtocolError("data was sent beyond a channel's window")
            # Joining small frames keeps the cost of the inbox close to the bytes that it holds.
            if channel.inbox and len(channel.inbox[-1]) < 4096:
                channel.inbox[-1] += payload
            else:
                channel.inbox.append(payload)
        channel.wake()

    def _shut(self, channel: ChannelState) -> None:
        channel.ended = channel.closed = True
        channel.wake()

    def _is_peers(self, number: int) -> bool:
        return number % 2 != self._next % 2

    def _frame(self, kind: int, number: int, payload: bytes | memoryview = b"") -> None:
        self._send(HEADER.pack(kind, number, len(payload)) + payload)


_SIZES = {OPEN: (1, MAX_LABEL), DATA: (1, MAX_PAYLOAD), CREDIT: (4, 4), END: (0, 0), CLOSE: (0, 0)}


def _check_header(kind: int, size: int) -> None:
    if kind not in _SIZES:
        raise ProtocolError(f"a frame has the unknown kind {kind}")
    least, most = _SIZES[kind]
    if not least <= size <= most:
        raise ProtocolError(f"a frame has {size} bytes, where {least} to {most} are allowed")
