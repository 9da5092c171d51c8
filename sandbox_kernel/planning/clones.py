"""The repositories that a sandbox has cloned into the user's folders, and may go on writing after a restart.

The guest's word counts for nothing here. A .git is a clone's only if the host saw that it was not there before, and
only while it is that very folder: one that the user puts in its place is protected like any other.
"""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterable

from ..errors import SandboxError
from ..hostfs.write_history import inode_of
from .pins import Pin
from .protection import MAX_PROTECTED


class Clones:
    def __init__(self) -> None:
        self._pins: deque[Pin] = deque(maxlen=MAX_PROTECTED)
        """While a folder is open, no other can be given its inode."""

    def add(self, path: str, protected: Iterable[Pin]) -> bool:
        """Blocks. `path` is a .git that has only just appeared."""
        with contextlib.suppress(SandboxError):
            pin = Pin(path)
            if stat.S_ISDIR(os.fstat(pin.descriptor).st_mode) and all(pin.inode != old.inode for old in protected):
                self._pins.append(pin)
                return True
        return False

    def __contains__(self, path: object) -> bool:
        """Blocks."""
        if self._pins and isinstance(path, str) and path.endswith("/.git"):
            with contextlib.suppress(OSError):
                return inode_of(os.lstat(path)) in [pin.inode for pin in tuple(self._pins)]
        return False
