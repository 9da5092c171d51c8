"""The gateway's notices among a cell's outputs, and what it learns from those outputs."""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ...text import printable
from .messages import Message

_FORK_FAILED = re.compile(r"can't start new thread|[Cc]annot fork|fork: (retry: )?Resource temporarily unavailable")
_READ_ONLY = re.compile(r"\.git\b[^\n]{0,200}: Read-only file system")
_HEADER_KEYS = ("msg_id", "msg_type", "session", "username", "date", "version", "subshell_id")
_MAX_NOTICES = 20


class CellSummary:
    """What a cell's outputs have shown so far. The checks after a cell use it to choose their hints."""

    def __init__(self, header: dict[str, Any]) -> None:
        self.header = header
        self.failed = False
        self.could_not_fork = False
        """Whether the output suggests that the process limit was reached. Some engines do not count that."""
        self.met_read_only = False
        """Whether a command's output shows a write to a read-only .git. Python's own errors get a better hint."""
        self.notices: set[str] = set()
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def parent(self) -> dict[str, Any]:
        """The parent header for notices. It is trimmed, since it came through the guest, which could have padded it."""
        return {
            key: self.header[key] for key in _HEADER_KEYS if key in self.header and len(str(self.header[key])) < 500
        }

    def add(self, message: Message) -> None:
        if message.type == "error":
            value = str(message.content.get("evalue"))[:200]
            is_in_fork = re.search(r"fork|_execute_child", str(message.content.get("traceback"))[-20_000:])
            self.could_not_fork |= bool(_FORK_FAILED.search(value) or ("[Errno 11]" in value and is_in_fork))
            self.failed = True
        elif message.type == "stream" and isinstance(text := message.content.get("text"), str):
            self.could_not_fork |= bool(_FORK_FAILED.search(text[-500:]))
            self.met_read_only |= bool(_READ_ONLY.search(text[-500:]))


class CellNotices:
    """Shows each notice once under the running cell, or keeps it for the next cell."""

    def __init__(self, publish: Callable[[str, dict[str, Any], dict[str, Any]], None]) -> None:
        self.cell: CellSummary | None = None
        """The cell whose outputs are being relayed. They may come after its reply, which has its own socket."""
        self._publish = publish
        self._waiting: deque[str] = deque(maxlen=_MAX_NOTICES)
        self._shown: list[str] = []
        self._cleared: list[str] = []
        self._is_clear_pending = False

    def add(self, text: str) -> None:
        """Show a notice now, or under the next cell if none is running."""
        if cell := self.cell:
            if text not in cell.notices and len(cell.notices) < _MAX_NOTICES:
                cell.notices.add(text)
                self._show(text, cell)
        elif text not in self._waiting:
            self._waiting.append(text)

    def withdraw(self, text: str) -> None:
        """Drop a notice that is no longer true, unless it has been shown."""
        if text in self._waiting:
            self._waiting.remove(text)

    def open(self, cell: CellSummary) -> None:
        """Begin a cell's outputs, and show the notices that waited for it."""
        self.cell = cell
        self._shown = []
        self._cleared = []
        self._is_clear_pending = False
        while self._waiting:
            self.add(self._waiting.popleft())

    def follow(self, message: Message) -> None:
        """Note which notices the cell's own `clear_output` takes off the screen."""
        if self.cell and self.cell.header.get("msg_id") == message.parent.get("msg_id"):
            is_clear = message.type == "clear_output"
            self._is_clear_pending |= is_clear
            if not (is_clear and message.content.get("wait")):
                self._apply_pending_clear()

    def repeat_cleared(self) -> None:
        """Show again the notices that were cleared. Call it at the end of the cell."""
        while self.cell and self._cleared:
            self._show(self._cleared.pop(0), self.cell)

    def _show(self, text: str, cell: CellSummary) -> None:
        self._apply_pending_clear()
        self._shown.append(text)
        # Not on stderr, since graders fail a cell that writes there.
        self._publish("stream", {"name": "stdout", "text": f"[sandbox] {printable(text)}\n"}, cell.parent)

    def _apply_pending_clear(self) -> None:
        if self._is_clear_pending:
            self._is_clear_pending = False
            self._cleared += self._shown
            self._shown = []
