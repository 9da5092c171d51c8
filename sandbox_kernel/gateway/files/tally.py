"""Running a transfer's files side by side, and keeping count of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ...api.files import Skipped, Transfer
from ...api.messages import Event
from .replies import spelled

T = TypeVar("T")

PIECE = 1 << 20
"""What a thread reads or writes at a time. None ever waits for a guest, which could then hold them all."""
_AT_ONCE = 4
_EVERY = 0.1
_MAX_SKIPPED = 100


class Tally:
    def __init__(self, emit: Callable[[Event], Awaitable[None]] | None = None) -> None:
        self.files = self.size = self.total = self._skipped_count = 0
        self._skipped: list[Skipped] = []
        self._emit, self._next = emit, 0.0

    def skip(self, path: str, why: str) -> None:
        self._skipped_count += 1
        if len(self._skipped) < _MAX_SKIPPED:
            self._skipped.append(Skipped(spelled(path), why))

    async def advance(self, size: int) -> None:
        self.size += size
        if self._emit and self.size < self.total and time.monotonic() >= self._next:
            self._next = time.monotonic() + _EVERY
            await self._emit(Event(done=self.size, total=self.total))

    async def finish(self) -> None:
        """Only this event has `done` equal to `total`."""
        if self._emit:
            await self._emit(Event(done=self.size, total=self.size))

    def describe(self, source: str, target: str) -> Transfer:
        return Transfer(
            source=source,
            target=target,
            files=self.files,
            size=self.size,
            skipped=self._skipped,
            skipped_count=self._skipped_count,
        )


async def each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at once. The first failure stops the rest."""

    async def worker() -> None:
        for item in pending:
            await work(item)

    pending = iter(items)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_AT_ONCE):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
