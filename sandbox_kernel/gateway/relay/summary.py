"""What the relay notices about one cell as its outputs pass."""

import re
import time
from typing import Any

from .messages import Message

_FORK_FAILED = re.compile(r"can't start new thread|[Cc]annot fork|fork: (retry: )?Resource temporarily unavailable")
_READ_ONLY = re.compile(r"\.git\b[^\n]{0,200}: Read-only file system")
_HEADER = ("msg_id", "msg_type", "session", "username", "date", "version", "subshell_id")


class CellSummary:
    def __init__(self, header: dict[str, Any]) -> None:
        self.header = header
        self.failed = False
        self.could_not_fork = False
        """A guess from its words, for a box that does not count that."""
        self.met_read_only = False
        """Likewise, but only for a command's words, since Python's own errors get a better hint."""
        self.notices: set[str] = set()
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def parent(self) -> dict[str, Any]:
        """The header for our notices to quote. It came through the guest, who could have padded it."""
        return {key: self.header[key] for key in _HEADER if key in self.header and len(str(self.header[key])) < 500}

    def add(self, message: Message) -> None:
        if message.type == "error":
            words = str(message.content.get("evalue"))[:200]
            in_a_start = re.search(r"fork|_execute_child", str(message.content.get("traceback"))[-20_000:])
            self.could_not_fork |= bool(_FORK_FAILED.search(words) or ("[Errno 11]" in words and in_a_start))
            self.failed = True
        elif message.type == "stream" and isinstance(text := message.content.get("text"), str):
            self.could_not_fork |= bool(_FORK_FAILED.search(text[-500:]))
            self.met_read_only |= bool(_READ_ONLY.search(text[-500:]))
