"""Holding off the garbage collector while a kernel starts, where it takes an eighth of the time and finds little."""

from __future__ import annotations

import gc
import os

from ..wire import records

_USUAL = gc.get_threshold()
_HELD = 1_000_000


def hold() -> None:
    """In the kernel's own process, and none that it starts. If nobody calls `release`, the first collection does."""
    if os.environ.pop(records.STARTING_VARIABLE, None):
        gc.set_threshold(_HELD)
        gc.callbacks.append(release)


def release(*_: object) -> None:
    if release in gc.callbacks:
        gc.callbacks.remove(release)
        gc.freeze()  # or the first cell would pay for a look at all that was imported
        gc.set_threshold(*_USUAL)
