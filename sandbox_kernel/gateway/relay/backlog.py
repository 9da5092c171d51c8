"""The queue of iopub messages that wait for the output filter.

A kernel never waits for its subscriber. Once a thousand messages are unread it silently drops the rest, including
errors and the end of the cell. So the gateway reads messages as they come, and chooses which to drop: never the newest,
and never a result, an error or a status.
"""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...outputs import budget
from .messages import DELIMITER, Skipped

_ESSENTIAL_TYPE = re.compile(rb'"msg_type": ?"(error|status|execute_result)"')
_COST_PER_FRAME = 64
_LONG_BYTES = budget.BURST // 4


class Overflow(Exception):
    """Marks the place in the backlog where messages were dropped."""


@dataclass
class _Entry:
    item: list[bytes] | Exception | Callable[[], object]
    """A message's frames, an exception to raise in the reader, or a function to call when the reader gets this far."""
    cost: int = 0
    may_be_dropped: bool = False


class Backlog:
    """A queue with a size limit, one writer (`fill`) and one reader (`receive`)."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[_Entry] = asyncio.Queue()
        self._size = 0
        self._tail: deque[_Entry] = deque()
        """The newest messages, while the queue has no room for them."""
        self._tail_size = 0
        self._shrunk = asyncio.Event()
        self._overflowing = False
        self._ended = False
        self._is_reader_waiting = False

    @property
    def is_long(self) -> bool:
        return self._size > _LONG_BYTES

    async def fill(self, receive: Callable[[], Awaitable[list[bytes]]]) -> None:
        """Queue what `receive` returns, until the connection ends.

        Frames stay unparsed, since parsed JSON can be many times larger.
        """
        while True:
            try:
                frames = await receive()
            except EOFError:
                self._ended = True
                self._add(_Entry(EOFError()))
                return
            except Skipped as skipped:
                self._add(_make_entry(skipped.with_traceback(None), skipped.frames))
            else:
                self._add(_make_entry(frames, frames))
            while self._size > budget.BURST + budget.RESERVE:
                self._shrunk.clear()
                await self._shrunk.wait()

    async def receive(self) -> list[bytes]:
        """Return the next message's frames.

        Raise the socket's EOFError and Skipped in the order in which they came, and Overflow where messages were
        dropped.
        """
        while True:
            self._is_reader_waiting = True
            entry = await self._queue.get()
            self._is_reader_waiting = False
            self._size -= entry.cost
            self._advance()
            self._shrunk.set()
            if isinstance(entry.item, list):
                return entry.item
            if isinstance(entry.item, Exception):
                raise entry.item
            entry.item()

    def call_when_caught_up(self, callback: Callable[[], object]) -> None:
        """Call a function once the reader has handled every message that is queued now."""
        if self._ended or (self._is_reader_waiting and self._queue.empty()):
            callback()
        else:
            self._add(_Entry(callback))

    def _add(self, entry: _Entry) -> None:
        self._tail.append(entry)
        self._tail_size += entry.cost
        self._advance()

    def _advance(self) -> None:
        """Move messages from the tail to the queue, and drop those for which neither has room."""
        while self._tail:
            entry = self._tail[0]
            if self._size + entry.cost <= budget.BURST or not entry.may_be_dropped:
                self._size += entry.cost
                self._overflowing = False
                self._queue.put_nowait(entry)
            elif not budget.fills_tail(len(self._tail) - 1, self._tail_size - entry.cost):
                return
            elif not self._overflowing:
                self._overflowing = True
                self._queue.put_nowait(_Entry(Overflow()))
            self._tail.popleft()
            self._tail_size -= entry.cost


def _make_entry(item: list[bytes] | Skipped, frames: list[bytes]) -> _Entry:
    cost = budget.COST_PER_MESSAGE + sum(map(len, frames)) + _COST_PER_FRAME * len(frames)
    header = frames[frames.index(DELIMITER) + 2 :][:1] if DELIMITER in frames else []
    return _Entry(item, cost, may_be_dropped=not any(_ESSENTIAL_TYPE.search(part, 0, 4096) for part in header))
