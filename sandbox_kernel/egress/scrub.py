"""Removes secrets from what a server sends back. Each byte of a secret becomes a star, so lengths stay correct."""

import base64
import json
import string
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from ..wire.aio import Duplex

MIN_LENGTH = 6
"""A shorter secret is not scrubbed: it would match by chance, and damage the reply."""
_TOKEN_CHARACTERS = (string.ascii_letters + string.digits + "-_.~+/=%:\\").encode()
_MAX_HELD_BYTES = 1 << 16
_PRINTABLE = bytes(range(0x20, 0x7F))


def forms(value: str) -> set[bytes]:
    """Return the forms of a secret to scrub: as it is, and as it looks inside JSON, a URL and Base64."""
    escaped = json.dumps(value)[1:-1]
    found = {
        text.encode() for text in (value, escaped, escaped.replace("/", "\\/"), quote(value, ""), quote_plus(value))
    }
    for shift in range(3):
        # The characters at each end depend on what is next to it.
        encoded = base64.b64encode(bytes(shift) + value.encode())
        found.add(encoded[(shift * 8 + 5) // 6 : (shift + len(value.encode())) * 8 // 6])
    return found if len(value) >= MIN_LENGTH else set()


class Scrubber:
    """Replaces the given texts with stars, in a whole value or in one stream."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted(set(texts), key=len, reverse=True)
        self._held = b""
        self._longest = len(self._texts[0]) if self._texts else 0
        self._alphabet = _PRINTABLE if any(text.strip(_TOKEN_CHARACTERS) for text in self._texts) else _TOKEN_CHARACTERS

    def scrub(self, data: bytes) -> bytes:
        """Scrub a complete value."""
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data

    def feed(self, data: bytes) -> bytes:
        """Take the next piece of the stream, and return what is safe to send.

        An unfinished last word is held back. Server-sent events end in a line break, so they are not delayed.

        What is held back must not depend on whether that word starts a secret. The guest sees where pieces end, and
        with a server that quotes its text, it could then guess a secret one character at a time.
        """
        data = self._held + data
        ending = data[max(0, len(data) - self._longest + 1) :]
        cut = len(data) - len(ending) + len(ending.rstrip(self._alphabet))
        # Never cut through a secret. What is held stays unscrubbed, since one secret may be the start of a longer one.
        while True:
            earliest = cut
            for text in self._texts:
                start = data.find(text, max(0, cut - len(text) + 1))
                if 0 <= start < earliest:
                    earliest = start
            if earliest == cut or len(data) - earliest > _MAX_HELD_BYTES:
                break
            cut = earliest
        self._held = data[cut:]
        return self.scrub(data)[:cut]

    def flush(self) -> bytes:
        """Return what was held back, at the end of the stream."""
        rest = self.scrub(self._held)
        self._held = b""
        return rest


class ScrubbedWebSocket:
    """A server's WebSocket stream (RFC 6455 section 5.2), with secrets scrubbed from what is read.

    Each frame is scrubbed by itself, so that nothing is held back past the end of a message.
    """

    def __init__(self, inner: Duplex, scrubber: Scrubber) -> None:
        self._read = inner.read
        self._scrubber = scrubber
        self.write = inner.write
        self.end = inner.end
        self.close = inner.close
        self.abort = inner.abort
        self._partial_head = b""
        self._payload_left = 0

    async def read(self) -> bytes:
        while data := await self._read():
            if safe := self._scrub_frames(self._partial_head + data):
                return safe
        return self._scrubber.flush()

    def _scrub_frames(self, data: bytes) -> bytes:
        output = []
        offset = 0
        self._partial_head = b""
        while offset < len(data):
            if self._payload_left:
                piece = data[offset : offset + self._payload_left]
                offset += len(piece)
                self._payload_left -= len(piece)
                output.append(self._scrubber.feed(piece))
                if not self._payload_left:
                    output.append(self._scrubber.flush())
                continue
            short_length = data[offset + 1] & 127 if offset + 1 < len(data) else 0
            head_size = 2 + {126: 2, 127: 8}.get(short_length, 0)  # a server's frames have no mask
            head = data[offset : offset + head_size]
            if len(head) < head_size:
                self._partial_head = head
                break
            offset += head_size
            self._payload_left = int.from_bytes(head[2:]) if head_size > 2 else short_length
            output.append(head)
        return b"".join(output)
