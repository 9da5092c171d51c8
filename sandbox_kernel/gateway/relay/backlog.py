"""Published messages that wait for the filter.

A kernel never waits for its subscriber: once a thousand messages are unread it drops the rest in silence, errors
and the end of the cell among them. So they are read as they come, and it is we who choose what to drop.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from ...outputs import budget
from .messages import DELIMITER
from .remains import Skipped

_ENDING = re.compile(rb'"msg_type": ?"(error|status)"')
_COST_PER_FRAME = 64


class Overflow(Exception):
    """Messages were dropped at this place."""


class Backlog:
    def __init__(self) -> None:
        self._items: asyncio.Queue[tuple[list[bytes] | Exception | asyncio.Event, int]] = asyncio.Queue()
        self._size = 0
        self._shrunk = asyncio.Event()
        self._overflowing = False
        self._ended = False
        self._is_reader_waiting = False

    async def fill(self, receive: Callable[[], Awaitable[list[bytes]]]) -> None:
        """Until the connection ends. Frames stay unparsed, since parsed JSON can be many times larger."""
        while True:
            try:
                frames = await receive()
            except EOFError:
                self._ended = True
                self._items.put_nowait((EOFError(), 0))
                return
            except Skipped as skipped:
                self._add(skipped.with_traceback(None), skipped.frames)
            else:
                self._add(frames, frames)
            while self._size > budget.BURST + budget.RESERVE:
                self._shrunk.clear()
                await self._shrunk.wait()

    async def receive(self) -> list[bytes]:
        """Raises what the socket did, each in its turn, and Overflow."""
        while True:
            self._is_reader_waiting = True
            item, cost = await self._items.get()
            self._is_reader_waiting = False
            self._size -= cost
            self._shrunk.set()
            if isinstance(item, list):
                return item
            if isinstance(item, Exception):
                raise item
            item.set()

    async def catch_up(self) -> None:
        """Returns when the reader has dealt with all that is here now."""
        if not self._ended and not (self._is_reader_waiting and self._items.empty()):
            reached = asyncio.Event()
            self._items.put_nowait((reached, 0))
            await reached.wait()

    def _add(self, item: list[bytes] | Skipped, frames: list[bytes]) -> None:
        cost = budget.COST_PER_MESSAGE + sum(map(len, frames)) + _COST_PER_FRAME * len(frames)
        if self._size + cost <= budget.BURST or _is_ending(frames):
            self._size += cost
            self._overflowing = False
            self._items.put_nowait((item, cost))
        elif not self._overflowing:
            self._overflowing = True
            self._items.put_nowait((Overflow(), 0))


def _is_ending(frames: list[bytes]) -> bool:
    header = frames[frames.index(DELIMITER) + 2 :][:1] if DELIMITER in frames else []
    return any(_ENDING.search(part, 0, 4096) for part in header)
