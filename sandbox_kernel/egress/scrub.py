"""Taking echoes of secrets out of a reply. Each becomes as many stars, so lengths and framing stay true."""

import base64
import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

MIN_LENGTH = 6
"""A shorter text would be found by chance, and spoil the reply."""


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

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def whole(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data

    def part(self, data: bytes) -> bytes:
        """Holds back only an ending that could begin a secret, so that events still arrive as they are sent."""
        data = self._held + data
        cut = min((_unfinished(data, text) for text in self._texts), default=len(data))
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


def _unfinished(data: bytes, text: bytes) -> int:
    """Where the longest ending of `data` that begins `text` starts."""
    at = max(0, len(data) - len(text) + 1)
    while (at := data.find(text[:1], at)) >= 0:
        if text.startswith(data[at:]):
            return at
        at += 1
    return len(data)
