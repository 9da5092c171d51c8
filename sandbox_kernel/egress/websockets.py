"""Scrubbing what a secret's host sends on a WebSocket (RFC 6455 section 5.2)."""

from ..wire.aio import Duplex
from .scrub import Scrubber


class Scrubbed:
    """Frame by frame, so that nothing is held past the end of a message."""

    def __init__(self, inner: Duplex, scrubber: Scrubber) -> None:
        self._read, self._scrubber = inner.read, scrubber
        self.write, self.end, self.close, self.abort = inner.write, inner.end, inner.close, inner.abort
        self._head = b""
        self._left = 0

    async def read(self) -> bytes:
        while data := await self._read():
            if safe := self._pass(self._head + data):
                return safe
        return self._scrubber.rest()

    def _pass(self, data: bytes) -> bytes:
        passed, at, self._head = [], 0, b""
        while at < len(data):
            if self._left:
                piece = data[at : at + self._left]
                at, self._left = at + len(piece), self._left - len(piece)
                passed += [self._scrubber.part(piece), b"" if self._left else self._scrubber.rest()]
                continue
            short = data[at + 1] & 127 if at + 1 < len(data) else 0
            size = 2 + {126: 2, 127: 8}.get(short, 0)  # a server's frames have no mask
            if len(head := data[at : at + size]) < size:
                self._head = head
                break
            at, self._left = at + size, int.from_bytes(head[2:]) if head[2:] else short
            passed.append(head)
        return b"".join(passed)
