"""The order of a shell's requests, with no I/O.

The kernel is given one cell at a time, and the rest wait here. So the relay always knows which cell is
running, and can put another kernel behind the cells that have not begun. The price is that aborting
those cells after an error, which a kernel does for its own queue, falls to the relay.
"""

import asyncio
import re
import time
from collections import deque

from ...text import printable
from .messages import Message


class HeldReply:
    """The cell's client sees it as running meanwhile. So it sends no other, and hears of a failure in this one."""

    def __init__(self, cell: Message, is_held: bool) -> None:
        self.cell = cell
        self.reached = asyncio.Event()
        self.messages: dict[str, Message] = {}
        """Its reply and its last status, by their channels."""
        self._is_held = is_held

    def takes(self, channel: str, message: Message) -> bool:
        is_last = message.is_idle if channel == "iopub" else (channel, message.type) == ("shell", "execute_reply")
        if not (self._is_held and is_last and message.parent.get("msg_id") == self.cell.header["msg_id"]):
            return False
        self.messages[channel] = message
        if len(self.messages) == 2:
            self.reached.set()
        return True


_UNDO = re.compile(r"%sandbox +undo\b.{0,100}")


class Execution:
    """One run of one cell, as records name it."""

    def __init__(self, request: Message) -> None:
        self.number: int | None = None
        """As the notebook shows it. It is the kernel's word, unlike the rest."""
        self.began = time.monotonic()
        self.is_aside = False
        """Whether it came from somewhere other than the notebook."""
        self.is_undo = bool(_UNDO.fullmatch(str(request.content.get("code"))[:200].strip()))
        """Whether it does nothing else."""
        self.is_silent = bool(request.content.get("silent"))
        found = request.metadata().get("cellId")
        self.cell_id = printable(found, 100) if isinstance(found, str) else None


class CellQueue:
    def __init__(self) -> None:
        self.running: Message | None = None
        self.turn: Execution | None = None
        self._waiting: deque[Message] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Message) -> None:
        self._waiting.append(request)

    def withdraw(self, request: Message) -> None:
        self._waiting = deque(waiting for waiting in self._waiting if waiting is not request)

    def take(self) -> Message | None:
        """The next request that may go to the kernel now, if any. Requests keep their order."""
        if not self._waiting or (self.running and _is_cell(self._waiting[0])):
            return None
        request = self._waiting.popleft()
        if _is_cell(request):
            self.running, self.turn = request, Execution(request)
        return request

    def is_running(self, header: dict[str, object]) -> bool:
        return self.running is not None and self.running.header["msg_id"] == header.get("msg_id")

    def finish(self, failed: bool) -> list[Message]:
        """The running cell is over. Returns the waiting cells that must now be answered as aborted."""
        request, self.running, self.turn = self.running, None, None
        if not (request and failed and request.content.get("stop_on_error", True)) or request.content.get("silent"):
            return []
        aborted = [waiting for waiting in self._waiting if _is_cell(waiting)]
        self._waiting = deque(waiting for waiting in self._waiting if not _is_cell(waiting))
        return aborted

    def clear(self) -> None:
        """The kernel died. What was meant for it must not run in the next."""
        self.running = self.turn = None
        self._waiting.clear()


def _is_cell(request: Message) -> bool:
    return request.type == "execute_request"
