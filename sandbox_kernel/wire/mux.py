"""Many channels on one byte stream, as a state machine with no I/O.

A frame is a kind (1 byte), a channel (4) and a payload length (4), big-endian, and then the payload.

Rules that both ends keep:
- The gateway opens odd channels and the guest agent even ones, each in rising order.
- A channel has at most WINDOW unacknowledged bytes in flight each way, so a reader that falls behind
  stalls its own channel and no other, and memory is bounded by WINDOW times the number of channels.
- END closes one direction and CLOSE both. Frames that arrive for a closed channel are dropped.
- Any other breach of the rules raises ProtocolError. The stream cannot be used after that.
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
    """One channel's buffer and flow control. Only the Mux changes it, except for `wake`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.inbox: deque[bytes] = deque()
        self.may_send = WINDOW
        self.may_receive = WINDOW
        self.unacknowledged = 0
        self.ended = False
        """True when nothing more will arrive. The inbox may still hold data."""
        self.sent_end = False
        self.closed = False
        """True when nothing more can be sent, and nothing more will arrive."""
        self.wake: Callable[[], None] = lambda: None
        """Called after each change that a reader or a writer may be waiting for."""


class Mux:
    """One end of the stream. `send` is called with each outgoing frame, and must not call the Mux."""

    def __init__(self, send: Callable[[bytes], object], *, gateway: bool) -> None:
        self._send = send
        self._next_number = 1 if gateway else 2
        self._last_peer_number = 0
        self._peer_channel_count = 0
        self._channels: dict[int, ChannelState] = {}
        self._partial_frame = b""

    def open(self, label: bytes) -> ChannelState:
        """Open a channel. The label tells the other end which service it is for."""
        channel = ChannelState(self._next_number)
        self._channels[channel.number] = channel
        self._next_number += 2
        self._send_frame(OPEN, channel.number, label)
        return channel

    def write(self, channel: ChannelState, data: memoryview) -> int:
        """Send as much as the window allows, in at most one frame. Return the number of bytes sent."""
        if channel.closed or channel.sent_end:
            raise BrokenPipeError("the channel is closed")
        size = min(len(data), channel.may_send, MAX_PAYLOAD)
        if size:
            channel.may_send -= size
            self._send_frame(DATA, channel.number, data[:size])
        return size

    def read(self, channel: ChannelState) -> bytes | None:
        """Return some data, b"" at the end, or None if the reader has to wait."""
        if not channel.inbox:
            return b"" if channel.ended else None
        data = channel.inbox.popleft()
        channel.unacknowledged += len(data)
        if channel.unacknowledged >= WINDOW // 4 and not channel.ended:
            self._send_frame(CREDIT, channel.number, channel.unacknowledged.to_bytes(4, "big"))
            channel.may_receive += channel.unacknowledged
            channel.unacknowledged = 0
        return data

    def end(self, channel: ChannelState) -> None:
        """Close the sending direction of a channel."""
        if not channel.closed:
            self._send_frame(END, channel.number)
            channel.sent_end = True
            channel.wake()

    def close(self, channel: ChannelState) -> None:
        """Close both directions and forget the channel. Call this also for one that the peer has closed."""
        if not channel.closed:
            self._send_frame(CLOSE, channel.number)
            self._mark_closed(channel)
        if self._channels.pop(channel.number, None) and self._is_peer_channel(channel.number):
            self._peer_channel_count -= 1

    def abort(self) -> None:
        """Mark every channel as closed, because the stream is gone."""
        for channel in list(self._channels.values()):
            self._mark_closed(channel)

    def receive(self, data: bytes) -> list[tuple[ChannelState, bytes]]:
        """Process incoming bytes. Return the channels that the peer opened, with their labels.

        Each counts against MAX_PEER_CHANNELS until this end closes it, whatever the peer does.
        """
        data = self._partial_frame + data
        offset = 0
        opened = []
        while len(data) - offset >= HEADER.size:
            kind, number, size = HEADER.unpack_from(data, offset)
            _check_header(kind, size)
            end = offset + HEADER.size + size
            if len(data) < end:
                break
            payload = data[end - size : end]
            offset = end
            if kind != OPEN:
                self._deliver(kind, number, payload)
            elif channel := self._accept(number):
                opened.append((channel, payload))
        self._partial_frame = data[offset:]
        return opened

    def _accept(self, number: int) -> ChannelState | None:
        if not self._is_peer_channel(number) or number <= self._last_peer_number:
            raise ProtocolError(f"channel {number} was opened out of turn")
        self._last_peer_number = number
        if self._peer_channel_count >= MAX_PEER_CHANNELS:
            self._send_frame(CLOSE, number)
            return None
        self._peer_channel_count += 1
        channel = ChannelState(number)
        self._channels[number] = channel
        return channel

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        channel = self._channels.get(number)
        if channel is None or channel.closed:
            last_opened = self._last_peer_number if self._is_peer_channel(number) else self._next_number - 2
            if not 0 < number <= last_opened:
                raise ProtocolError(f"channel {number} was never opened")
            return
        if kind == CLOSE:
            self._mark_closed(channel)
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
            # Joining small frames keeps the inbox's memory use close to the number of bytes in it.
            if channel.inbox and len(channel.inbox[-1]) < 4096:
                channel.inbox[-1] += payload
            else:
                channel.inbox.append(payload)
        channel.wake()

    def _mark_closed(self, channel: ChannelState) -> None:
        channel.ended = True
        channel.closed = True
        channel.wake()

    def _is_peer_channel(self, number: int) -> bool:
        return number % 2 != self._next_number % 2

    def _send_frame(self, kind: int, number: int, payload: bytes | memoryview = b"") -> None:
        self._send(HEADER.pack(kind, number, len(payload)) + payload)


_PAYLOAD_SIZES = {OPEN: (1, MAX_LABEL), DATA: (1, MAX_PAYLOAD), CREDIT: (4, 4), END: (0, 0), CLOSE: (0, 0)}


def _check_header(kind: int, size: int) -> None:
    if kind not in _PAYLOAD_SIZES:
        raise ProtocolError(f"a frame has the unknown kind {kind}")
    minimum, maximum = _PAYLOAD_SIZES[kind]
    if not minimum <= size <= maximum:
        raise ProtocolError(f"a frame has {size} bytes, where {minimum} to {maximum} are allowed")
