"""What runs first in a kernel's process.

It holds off the garbage collector, which takes an eighth of a start's time and finds little. In a spare kernel it also
notes the modules that are sought in vain, since a kernel that started later might find them.
"""

from __future__ import annotations

import gc
import os
import sys

from ..wire import records

_USUAL = gc.get_threshold()
_HELD = 1_000_000


class _MissingModules:
    """The last finder on `sys.meta_path`. It finds nothing, and notes what it was asked for."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        self.names.add(fullname.partition(".")[0])


_missing = _MissingModules()


def take_missing_modules() -> set[str]:
    """Return the top-level names that could not be imported so far, and stop noting them."""
    if _missing in sys.meta_path:
        sys.meta_path.remove(_missing)
    return _missing.names


def hold() -> None:
    """In the kernel's own process, and none that it starts. If nobody calls `release`, the first collection does."""
    if os.environ.pop(records.STARTING_VARIABLE, None):
        gc.set_threshold(_HELD)
        gc.callbacks.append(release)
        if os.getcwd() == records.WARM_KERNEL_FOLDER:
            sys.meta_path.append(_missing)


def release(*_: object) -> None:
    if release in gc.callbacks:
        gc.callbacks.remove(release)
        gc.freeze()  # or the first cell would pay for a look at all that was imported
        gc.set_threshold(*_USUAL)
