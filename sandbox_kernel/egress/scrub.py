"""Taking echoes of secrets out of a reply. Each becomes as many stars, so lengths and framing stay true."""

import base64
import json
import string
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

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
