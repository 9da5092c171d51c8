"""The order of shell requests, and the gateway's notices among a cell's outputs. This module does no I/O.

The kernel is given one cell at a time, and the rest wait here. So the relay always knows which cell is running, and can
send the waiting cells to another kernel. In return, the relay must abort the waiting cells after an error, as a kernel
does for its own queue.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any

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

    def capture(self, channel: str, message: Message) -> bool:
        """Keep the message if it is the cell's reply or final status. Return True if it was kept."""
        is_last = message.is_idle if channel == "iopub" else (channel, message.type) == ("shell", "execute_reply")
        if not (self._is_held and is_last and message.parent_id == self.cell.id):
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
        self.is_external = False
        """Whether the code came from somewhere other than the notebook, such as `run-code`."""
        self.is_sent = False
        """Whether the kernel has been given the cell."""
        self.is_ending = False
        """Whether the kernel has given its reply or its final status."""
        self.is_idle = False
        """Whether its final status has been sent to Jupyter."""
        self.is_undo = bool(_UNDO.fullmatch(str(request.content.get("code"))[:200].strip()))
        """Whether the cell holds only `%sandbox undo`."""
        self.is_silent = bool(request.content.get("silent"))
        cell_id = request.metadata().get("cellId")
        self.cell_id = printable(cell_id, 100) if isinstance(cell_id, str) else None


class CellQueue:
    """The shell requests that wait for the kernel, and the cell that is running."""

    def __init__(self) -> None:
        self.running: Message | None = None
        self.execution: Execution | None = None
        self.interrupted: Message | None = None
        """The latest cell that was interrupted before the kernel was given it."""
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
            self.execution = Execution(request)
        return request

    def interrupt(self) -> None:
        """Mark the next cell as interrupted, unless the kernel is running one, which a signal would reach."""
        if self.execution and not self.execution.is_sent:
            self.interrupted = self.running
        elif not self.execution or self.execution.is_ending:
            self.interrupted = next(filter(_is_cell, self._waiting), None)

    def is_running(self, header: dict[str, object]) -> bool:
        return self.running is not None and self.running.id == header.get("msg_id")

    def finish(self, failed: bool) -> list[Message]:
        """End the running cell. Return the waiting cells that must now be answered as aborted."""
        request = self.running
        self.running = self.execution = None
        if not (request and failed and request.content.get("stop_on_error", True)) or request.content.get("silent"):
            return []
        aborted = [waiting for waiting in self._waiting if _is_cell(waiting)]
        self._waiting = deque(waiting for waiting in self._waiting if not _is_cell(waiting))
        return aborted

    def clear(self) -> None:
        """Drop every request. Those that were meant for a dead kernel must not run in the next one."""
        self.running = self.execution = None
        self._waiting.clear()


def _is_cell(request: Message) -> bool:
    return request.type == "execute_request"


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

    def begin_cell(self, cell: CellSummary) -> None:
        """Begin a cell's outputs, and show the notices that waited for it."""
        self.cell = cell
        self._shown = []
        self._cleared = []
        self._is_clear_pending = False
        while self._waiting:
            self.add(self._waiting.popleft())

    def track_clears(self, message: Message) -> None:
        """Note which notices the cell's own `clear_output` takes off the screen."""
        if self.cell and self.cell.header.get("msg_id") == message.parent_id:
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
