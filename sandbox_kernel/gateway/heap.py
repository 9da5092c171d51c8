"""Keeping freed memory while it may be needed again, and giving it back afterwards.

A sandbox that has ended is a megabyte or two in a few objects that refer to one another. Python collects by the
number of objects, so dozens would pile up, and the C library would then keep the pages.
"""

import asyncio
import contextlib
import ctypes
import gc
import time

from .relay import CellSummary
from .sandbox.feature import Feature

_DELAY = 1.0
_SHARE = 200
"""The loop stands still for one part in so many at most."""
_KEPT_FOR = 5.0


class HeapTrimmer(Feature):
    def __init__(self) -> None:
        self._collecting: asyncio.TimerHandle | None = None
        self._trimming: asyncio.TimerHandle | None = None
        self._took = 0.0

    async def after_cell(self, cell: CellSummary) -> None:
        self.trim_soon()

    def collect_soon(self) -> None:
        if self._collecting is None:
            self._collecting = asyncio.get_running_loop().call_later(max(_DELAY, _SHARE * self._took), self._collect)

    def trim_soon(self) -> None:
        if self._trimming is None:
            self._trimming = asyncio.get_running_loop().call_later(_KEPT_FOR, self._trim)

    def _collect(self) -> None:
        began = time.thread_time()
        gc.collect()
        self._collecting, self._took = None, time.thread_time() - began
        _give_back()

    def _trim(self) -> None:
        self._trimming = None
        _give_back()


def _give_back() -> None:
    with contextlib.suppress(AttributeError):
        asyncio.get_running_loop().run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)
