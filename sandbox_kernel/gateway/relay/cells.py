"""The order of shell requests. This module does no I/O.

The kernel is given one cell at a time, and the rest wait here. So the relay always knows which cell is running, and can
send the waiting cells to another kernel. In return, the relay must abort the waiting cells after an error, as a kernel
does for its own queue.
"""

import asyncio
import re
import time
from collections import deque

from ...text import printable
from .messages import Message


class HeldReply:
    """Holds back a cell's reply and final status while the box is replaced.

    Meanwhile the client sees the cell as running. So it sends no other cell, and a failure is reported in this one.
    """

    def __init__(self, cell: Message, is_held: bool) -> None:
        self.cell = cell
        self.reached = asyncio.Event()
        """Set once both messages are held, or the cell has ended in another way."""
        self.messages: dict[str, Message] = {}
        """The reply and the final status, by channel."""
        self._is_held = is_held

    def takes(self, channel: str, message: Message) -> bool:
        """Keep the message if it is the cell's reply or final status. Return True if it was kept."""
        is_last = message.is_idle if channel == "iopub" else (channel, message.type) == ("shell", "execute_reply")
        if not (self._is_held and is_last and message.parent.get("msg_id") == self.cell.header["msg_id"]):
            return False
        self.messages[channel] = message
        if len(self.messages) == 2:
            self.reached.set()
        return True


_UNDO = re.compile(r"%sandbox +undo\b.{0,100}")


class Execution:
    """One run of one cell, as events and the connection log refer to it."""

    def __init__(self, request: Message) -> None:
        self.number: int | None = None
        """The execution count that the notebook shows. Unlike the other fields, it comes from the guest."""
        self.began = time.monotonic()
        self.is_aside = False
        """Whether the code came from somewhere other than the notebook, such as `run-code`."""
        self.is_undo = bool(_UNDO.fullmatch(str(request.content.get("code"))[:200].strip()))
        """Whether the cell holds only `%sandbox undo`."""
        self.is_silent = bool(request.content.get("silent"))
        cell_id = request.metadata().get("cellId")
        self.cell_id = printable(cell_id, 100) if isinstance(cell_id, str) else None


class CellQueue:
    """The shell requests that wait for the kernel, and the cell that is running."""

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
        """Remove and return the next request that may go to the kernel now, if any. Requests keep their order."""
        if not self._waiting or (self.running and _is_cell(self._waiting[0])):
            return None
        request = self._waiting.popleft()
        if _is_cell(request):
            self.running = request
            self.turn = Execution(request)
        return request

    def is_running(self, header: dict[str, object]) -> bool:
        return self.running is not None and self.running.header["msg_id"] == header.get("msg_id")

    def finish(self, failed: bool) -> list[Message]:
        """End the running cell. Return the waiting cells that must now be answered as aborted."""
        request = self.running
        self.running = self.turn = None
        if not (request and failed and request.content.get("stop_on_error", True)) or request.content.get("silent"):
            return []
        aborted = [waiting for waiting in self._waiting if _is_cell(waiting)]
        self._waiting = deque(waiting for waiting in self._waiting if not _is_cell(waiting))
        return aborted

    def clear(self) -> None:
        """Drop every request. Those that were meant for a dead kernel must not run in the next one."""
        self.running = self.turn = None
        self._waiting.clear()


def _is_cell(request: Message) -> bool:
    return request.type == "execute_request"
