"""Clearing the setuid and setgid bits that a guest has put on the user's files.

The system call filter refuses setuid. It must let `chmod g+s` through, which is ordinary on a folder. And in a named
image the filter is installed by that image's own Python, which may be hostile.
"""

import contextlib
import os
import stat
import time

from ...errors import SandboxError
from ...hostfs.disk_use import walk_disk_use
from ...planning import PinnedPath, Plan
from ...policy.folders import within

_OWNER_LISTS = stat.S_IRUSR | stat.S_IXUSR
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH


class SetuidFiles:
    """One for each sandbox. Files that have not changed since it got their folder are left alone."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        self._protected: set[str] = set()
        self._bits = stat.S_ISGID

    def include(self, plan: Plan) -> None:
        """Watch the folders that this plan's guest can write directly. Call it before the box starts."""
        if not plan.box.synced:  # a sync never carries these bits
            self._since = dict.fromkeys(plan.exposed, time.time()) | self._since
            self._protected = set(plan.mount_plan.protected)
            self._bits |= stat.S_ISUID if plan.box.spec.image else 0

    def clear(self, paths: list[str]) -> list[str]:
        """Clear the bits on these files. Return those that had any. Blocks."""
        return [path for path in paths if self._clear(path)]

    def clear_all(self) -> list[str]:
        """Search every folder, and clear the bits. Return the files that had any. Blocks."""
        marked = []
        for top, since in self._since.items():
            self._unlock(top, since)
            for path, found, _ in walk_disk_use(top, self._protected):
                if not stat.S_ISDIR(found.st_mode):
                    marked += [path] if found.st_mode & self._bits else []
                elif _hides_files(found):
                    self._unlock(path, since)
        return self.clear(marked)

    def _clear(self, path: str) -> bool:
        since = min((moment for top, moment in self._since.items() if within(path, top)), default=None)
        with contextlib.suppress(SandboxError, OSError), contextlib.closing(PinnedPath(path)) as pin:
            found = os.fstat(pin.descriptor)
            if since and found.st_ctime >= since and stat.S_ISREG(found.st_mode) and found.st_mode & self._bits:
                _change_mode(pin, found.st_mode & ~self._bits)
                return True
        return False

    def _unlock(self, folder: str, since: float) -> None:
        with contextlib.suppress(SandboxError, OSError), contextlib.closing(PinnedPath(folder)) as pin:
            found = os.fstat(pin.descriptor)
            if found.st_ctime >= since and _hides_files(found):
                _change_mode(pin, found.st_mode | _OWNER_LISTS)


def _hides_files(folder: os.stat_result) -> bool:
    """Return True if other users can run what is in the folder, while its owner cannot list it."""
    return bool(folder.st_mode & _OTHERS_ENTER) and folder.st_mode & _OWNER_LISTS != _OWNER_LISTS


def _change_mode(pin: PinnedPath, mode: int) -> None:
    """Change the mode of the very file that is held, whatever its path leads to by now."""
    os.chmod(f"/proc/self/fd/{pin.descriptor}", stat.S_IMODE(mode))
