"""Taking echoes of secrets out of a reply. Each becomes as many stars, so lengths and framing stay true."""

import base64
import json
import string
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from ..wire.aio import Duplex

MIN_LENGTH = 6
"""A shorter text would be found by chance, and spoil the reply."""
_TOKEN = (string.ascii_letters + string.digits + "-_.~+/=%:\\").encode()
_PRINTABLE = bytes(range(0x20, 0x7F))


def forms(value: str) -> set[bytes]:
    """As it is, and as it looks inside JSON, a URL and Base64."""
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
    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted(set(texts), key=len, reverse=True)
        self._held = b""
        self._longest = len(self._texts[0]) if self._texts else 0
        self._alphabet = _PRINTABLE if any(text.strip(_TOKEN) for text in self._texts) else _TOKEN

    def whole(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data

    def part(self, data: bytes) -> bytes:
        """Holds back an unfinished last word, so that events, which end in a line break, arrive as they are sent.

        It must not ask whether that word begins a secret. The guest sees where pieces end, and with a server that
        quotes its text it could then guess a secret one character at a time.
        """
        data = self._held + data
        ending = data[max(0, len(data) - self._longest + 1) :]
        cut = len(data) - len(ending) + len(ending.rstrip(self._alphabet))
        # What is held is kept as it came: one secret may be the start of a longer one.
        while straddling := [at for t in self._texts if 0 <= (at := data.find(t, max(0, cut - len(t) + 1))) < cut]:
            if len(data) - min(straddling) > 1 << 16:
                break
            cut = min(straddling)
        self._held = data[cut:]
        return self.whole(data)[:cut]

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)


class ScrubbedWebSocket:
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
