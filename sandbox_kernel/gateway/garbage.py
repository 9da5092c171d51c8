"""Giving back the memory of sandboxes that have ended.

Each is a megabyte or two in a few objects that refer to one another. Python collects by the number of objects, so
dozens would pile up, and the C library would then keep the pages.
"""

import asyncio
import contextlib
import ctypes
import gc
import time

_DELAY = 1.0
_SHARE = 200
"""The loop stands still for one part in so many at most."""
_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Before any thread starts. glibc would give each a heap of its own, whose top it cannot be asked to give back."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class Garbage:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._took = 0.0

    def collect_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(max(_DELAY, _SHARE * self._took), self._collect)

    def _collect(self) -> None:
        began = time.thread_time()
        gc.collect()
        self._timer, self._took = None, time.thread_time() - began
        with contextlib.suppress(AttributeError):  # only glibc has it
            asyncio.get_running_loop().run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)
