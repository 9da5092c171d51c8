"""What of a guest's output may reach a terminal."""

import re

from ..api.messages import Event
from ..text import printable

# Control strings can set the clipboard, and have some terminals write files or type. Drawing needs none of them.
_STRING_START = re.compile(rb"\x1b[\x00-\x1f\x7f]*[]P_^Xk]|\xc2[\x90\x98\x9d-\x9f]")
_STRING_END = re.compile(rb"\x07|\x1b\\|\xc2\x9c|[\x18\x1a\n]")
_UNFINISHED = re.compile(rb"(\x1b[\x00-\x1f\x7f]*|\xc2)\Z")
_CANCEL = b"\x18"


class TerminalFilter:
    """Passes on what draws, and drops control strings."""

    def __init__(self) -> None:
        self._held = b""
        self._is_in_string = False

    def filter(self, data: bytes) -> bytes:
        data, passed = self._held + data, []
        while found := (_STRING_END if self._is_in_string else _STRING_START).search(data):
            # The terminal must not join what came before a string to what comes after it.
            passed.append(b"" if self._is_in_string else data[: found.start()] + _CANCEL)
            data, self._is_in_string = data[found.end() :], not self._is_in_string
        unfinished = _UNFINISHED.search(data)
        self._held = unfinished[0][:1] if unfinished else b""
        return b"".join(passed) + (b"" if self._is_in_string else data[: unfinished.start() if unfinished else None])

    def show(self, event: Event) -> bytes:
        notice = f"\r\n{printable(event.progress)}\r\n".encode() if event.progress else b""
        return notice + self.filter(event.stdout or b"")
