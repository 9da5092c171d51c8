"""Giving freed memory back to the system, a little after it was last needed.

An ended sandbox leaves a few large objects that refer to one another. Python starts a collection by the number of
objects and not by their size, so these would pile up. And `__main__.py` has the C library keep freed pages, so after
large transfers the gateway would stay more than half as large again.
"""

import asyncio
import contextlib
import ctypes
import gc
import time

from .relay import CellSummary
from .sandbox.feature import Feature

_COLLECT_DELAY = 1.0
_DELAY_PER_PAUSE = 200
"""A collection waits this many times as long as the last one took, so the loop is paused for 0.5% of the time."""
_TRIM_DELAY = 5.0


class HeapTrimmer(Feature):
    """Schedules collections and trims. One instance serves the whole gateway, as a feature of every sandbox."""

    def __init__(self) -> None:
        self._collecting: asyncio.TimerHandle | None = None
        self._trimming: asyncio.TimerHandle | None = None
        self._last_pause = 0.0

    async def after_cell(self, cell: CellSummary) -> None:
        self.trim_soon()

    def collect_soon(self) -> None:
        """Collect garbage soon, and then trim. Call this when a sandbox has ended."""
        if self._collecting is None:
            delay = max(_COLLECT_DELAY, _DELAY_PER_PAUSE * self._last_pause)
            self._collecting = asyncio.get_running_loop().call_later(delay, self._collect)

    def trim_soon(self) -> None:
        """Give free pages back in a few seconds. Until then, the next large output can reuse them."""
        if self._trimming is None:
            self._trimming = asyncio.get_running_loop().call_later(_TRIM_DELAY, self._trim)

    def _collect(self) -> None:
        began = time.thread_time()
        gc.collect()
        self._last_pause = time.thread_time() - began
        self._collecting = None
        _give_back()

    def _trim(self) -> None:
        self._trimming = None
        _give_back()


def _give_back() -> None:
    """Call malloc_trim in a thread. Only glibc has it."""
    with contextlib.suppress(AttributeError):
        asyncio.get_running_loop().run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)
