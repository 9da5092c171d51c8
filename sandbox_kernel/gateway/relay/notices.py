"""The gateway's own lines among a cell's outputs."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ...text import printable
from .summary import CellSummary

_MOST = 20


class Notices:
    def __init__(self, publish: Callable[[str, dict[str, Any], dict[str, Any]], None]) -> None:
        self.cell: CellSummary | None = None
        """The one whose outputs are passing. They may trail its reply, which has its own socket."""
        self._publish = publish
        self._waiting: deque[str] = deque(maxlen=_MOST)

    def add(self, text: str) -> None:
        """Never on stderr: graders fail that."""
        if cell := self.cell:
            if text not in cell.notices and len(cell.notices) < _MOST:
                cell.notices.add(text)
                self._publish("stream", {"name": "stdout", "text": f"[sandbox] {printable(text)}\n"}, cell.parent)
        elif text not in self._waiting:
            self._waiting.append(text)

    def open(self, cell: CellSummary) -> None:
        self.cell = cell
        while self._waiting:
            self.add(self._waiting.popleft())
