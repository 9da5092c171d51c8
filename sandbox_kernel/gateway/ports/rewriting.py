"""Putting the browser's address where an app has written its own, as Gradio and Starlette do from `Host`."""

import re

import h11

from ...egress.replies import header
from .visit import Visit

_TYPES = (b"text/html", b"application/json", b"text/event-stream")
_OF_A_FILE = (b"last-modified", b"content-disposition", b"content-range", b"content-encoding")


def is_generated(head: h11.Response) -> bool:
    """A file is passed on to the byte."""
    kind = header(head, b"content-type").partition(b";")[0].strip()
    return kind in _TYPES and not any(header(head, name) for name in _OF_A_FILE)


class Rewriter:
    def __init__(self, visit: Visit) -> None:
        self._new = {visit.inside: visit.outside, b"ws://" + visit.inner_host: b"ws" + visit.outside[4:]}
        self._old = re.compile(b"(?:%s)(?![0-9])" % b"|".join(self._new))
        self._held = b""

    def part(self, data: bytes) -> bytes:
        """Holds back only an ending that may be the start of an address."""
        data = self._held + data
        starts = (size for old in self._new for size in range(1, len(old) + 1) if data.endswith(old[:size]))
        cut = len(data) - max(starts, default=0)
        self._held = data[cut:]
        return self._old.sub(lambda found: self._new[found[0]], data[:cut])

    def rest(self) -> bytes:
        return self._new.get(self._held, self._held)
