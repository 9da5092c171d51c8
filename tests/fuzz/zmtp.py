"""What a kernel sends on a ZeroMQ socket (`relay.zmtp`), up to the Jupyter message that is made from the frames.

An input is one byte that chooses the chunk sizes, and then what the kernel sends after its greeting. If that byte is
255, the input holds the greeting too. The limits are made small, so that a short input can reach them.
"""

import contextlib
from collections import deque
from unittest import mock

from sandbox_kernel.gateway.relay import zmtp
from sandbox_kernel.gateway.relay.messages import BadMessage, Message, Signer, Skipped, salvage
from sandbox_kernel.wire.aio import Channel
from sandbox_kernel.wire.mux import ProtocolError

from .support import finish, split

MAX_MESSAGE_BYTES = 600
MAX_FRAMES = 40
WITH_GREETING = 255
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
READY = b"\x04\x06\x05READY"
UNSIGNED = Signer("")


class ScriptedChannel(Channel):
    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = deque(chunks)
        self.written = b""

    async def read(self, limit: int = 1 << 20) -> bytes:
        chunk = self.chunks.popleft() if self.chunks else b""
        if len(chunk) > limit:
            self.chunks.appendleft(chunk[limit:])
        return chunk[:limit]

    async def write(self, data: bytes) -> None:
        self.written += data


def seeds() -> list[bytes]:
    failure = {"status": "error", "ename": "KeyError", "evalue": 'é"\\\n', "traceback": ["one", "two \x1b" * 60]}
    contents = [
        ("status", {"execution_state": "idle"}),
        ("stream", {"name": "stdout", "text": "x" * 300}),
        ("error", failure),
        ("execute_reply", {"status": "ok", "execution_count": 7, "payload": ["y" * 500]}),
    ]
    messages = [Message.make(type, content, {}, [b"topic"]).frames(UNSIGNED) for type, content in contents]
    messages.append([b""] * (MAX_FRAMES + 1))
    found = []
    for frames in messages:
        channel = ScriptedChannel([])
        for message in (frames, messages[0]):
            finish(zmtp.ZmtpSocket(channel).send(message))
        found.append(b"\x35" + channel.written)
    found.append(bytes([WITH_GREETING]) + GREETING + READY + b"\x04\x05\x04PING" + found[0][1:])
    return found


def check(data: bytes) -> bool:
    if not data:
        return False
    stream = data[1:] if data[0] == WITH_GREETING else GREETING + READY + data[1:]
    with mock.patch.multiple(zmtp, MAX_MESSAGE_BYTES=MAX_MESSAGE_BYTES, MAX_FRAMES=MAX_FRAMES, READ_AHEAD_BYTES=500):
        try:
            whole = _receive([stream])
        except ProtocolError:
            assert data[0] == WITH_GREETING, "a valid greeting was refused"
            return False
        assert _receive(split(stream, data[0])) == whole, "the result depends on the chunk sizes"
    assert [(frames, is_whole) for frames, is_whole, _ in whole] == _reference(stream[len(GREETING) :])
    return bool(whole)


def _receive(chunks: list[bytes]) -> list[tuple[list[bytes], bool, list[bytes] | None]]:
    """Return each message's frames, whether they are all there, and the frames that the relay would send on."""
    socket = zmtp.ZmtpSocket(ScriptedChannel(chunks))
    received = []
    with contextlib.suppress(EOFError):
        finish(socket.greet(b"SUB"))
        while True:
            try:
                frames = finish(socket.receive())
            except Skipped as skipped:
                received.append((skipped.frames, False, _forward(skipped.frames, skipped)))
            else:
                received.append((frames, True, _forward(frames, None)))
    return received


def _forward(frames: list[bytes], skipped: Skipped | None) -> list[bytes] | None:
    assert sum(map(len, frames)) <= MAX_MESSAGE_BYTES and len(frames) <= MAX_FRAMES
    try:
        message = salvage(frames, skipped.truncated) if skipped else Message.parse(frames, UNSIGNED)
    except BadMessage:
        return None
    if message is None:
        return None
    forwarded = message.rewritten(message.content).frames(UNSIGNED)
    assert Message.parse(forwarded, UNSIGNED).type == message.type
    return forwarded


def _reference(data: bytes) -> list[tuple[list[bytes], bool]]:
    """Parse the frames in the plainest way, as RFC 23 gives them. The first is the handshake's."""
    frames = []
    while data:
        start = 9 if data[0] & 2 else 2
        end = start + int.from_bytes(data[1:start])
        if end > len(data):
            break
        frames.append((data[0], data[start:end]))
        data = data[end:]
    messages = []
    kept: list[bytes] = []
    is_whole = True
    for flags, body in frames[1:]:
        if flags & 4:
            continue
        is_whole = is_whole and len(kept) < MAX_FRAMES and sum(map(len, kept)) + len(body) <= MAX_MESSAGE_BYTES
        if is_whole:
            kept.append(body)
        if not flags & 1:
            messages.append((kept, is_whole))
            kept = []
            is_whole = True
    return messages
