"""Filtering a guest's output for a terminal on which programs must be able to draw."""

import re

from ..api.messages import Event
from ..text import printable

# Control strings can set the clipboard, and have some terminals write files or type. Drawing needs none of them.
_STRING_START = re.compile(rb"\x1b[\x00-\x1f\x7f]*[]P_^Xk]|\xc2[\x90\x98\x9d-\x9f]")
_STRING_END = re.compile(rb"\x07|\x1b\\|\xc2\x9c|[\x18\x1a\n]")
_UNFINISHED = re.compile(rb"(\x1b[\x00-\x1f\x7f]*|\xc2)\Z")
_CANCEL = b"\x18"


class TerminalFilter:
    """A filter that drops control strings from a stream, and passes everything else."""

    def __init__(self) -> None:
        self._held = b""
        self._is_in_string = False

    def filter(self, data: bytes) -> bytes:
        """Return the part of `data` that may be shown. A control string may span several calls."""
        data = self._held + data
        passed = bytearray()
        while boundary := (_STRING_END if self._is_in_string else _STRING_START).search(data):
            if not self._is_in_string:
                # CANCEL keeps the terminal from joining the bytes before a string to those after it.
                passed += data[: boundary.start()] + _CANCEL
            data = data[boundary.end() :]
            self._is_in_string = not self._is_in_string
        self._held = b""
        if unfinished := _UNFINISHED.search(data):
            self._held = unfinished[0][:1]
            data = data[: unfinished.start()]
        if not self._is_in_string:
            passed += data
        return bytes(passed)

    def show(self, event: Event) -> bytes:
        """Return the bytes to write to the terminal for an event: its notice, and its filtered output."""
        notice = f"\r\n{printable(event.progress)}\r\n".encode() if event.progress else b""
        return notice + self.filter(event.stdout or b"")
