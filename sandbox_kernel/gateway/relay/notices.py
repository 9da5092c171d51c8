"""The gateway's own lines among a cell's outputs."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ...text import printable
from .messages import Message
from .summary import CellSummary

_MOST = 20


class Notices:
    def __init__(self, publish: Callable[[str, dict[str, Any], dict[str, Any]], None]) -> None:
        self.cell: CellSummary | None = None
        """The one whose outputs are passing. They may trail its reply, which has its own socket."""
        self._publish = publish
        self._waiting: deque[str] = deque(maxlen=_MOST)
        self._shown: list[str] = []
        self._cleared: list[str] = []
        self._is_clear_pending = False

    def add(self, text: str) -> None:
        """Never on stderr: graders fail that."""
        if cell := self.cell:
            if text not in cell.notices and len(cell.notices) < _MOST:
                cell.notices.add(text)
                self._show(text, cell)
        elif text not in self._waiting:
            self._waiting.append(text)

    def withdraw(self, text: str) -> None:
        """Drop a line that is no longer true, unless it has been shown."""
        if text in self._waiting:
            self._waiting.remove(text)

    def open(self, cell: CellSummary) -> None:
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
        self._publish("stream", {"name": "stdout", "text": f"[sandbox] {printable(text)}\n"}, cell.parent)

    def _apply_pending_clear(self) -> None:
        if self._is_clear_pending:
            self._is_clear_pending = False
            self._cleared += self._shown
            self._shown = []
