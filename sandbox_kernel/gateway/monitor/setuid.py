"""Clear the setuid and setgid bits that a guest has put on the user's files.

The system call filter refuses setuid, but that is not enough. It must allow `chmod g+s`, which is ordinary on a
folder. And in a named image the filter is installed by that image's own Python, which may be hostile.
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
    """The folders that one sandbox can write. Files that have not changed since it got their folder are left alone."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        """When the sandbox got each folder."""
        self._protected: set[str] = set()
        self._bits = stat.S_ISGID

    def include(self, plan: Plan) -> None:
        """Watch the folders that this plan's guest can write directly. Call it before the box starts."""
        if not plan.box.synced:  # a sync never carries these bits
            self._since = dict.fromkeys(plan.exposed, time.time()) | self._since
            self._protected = set(plan.mount_plan.protected)
            if plan.box.spec.image:
                self._bits |= stat.S_ISUID

    def clear(self, paths: list[str]) -> list[str]:
        """Clear the bits on these files. Return those that had any. This blocks."""
        return [path for path in paths if self._clear(path)]

    def clear_all(self) -> list[str]:
        """Search every folder, and clear the bits. Return the files that had any. This blocks."""
        marked = []
        for top, since in self._since.items():
            self._make_listable(top, since)
            for path, status, _ in walk_disk_use(top, self._protected):
                if not stat.S_ISDIR(status.st_mode):
                    if status.st_mode & self._bits:
                        marked.append(path)
                elif _hides_files(status):
                    self._make_listable(path, since)
        return self.clear(marked)

    def _clear(self, path: str) -> bool:
        since = min((moment for top, moment in self._since.items() if within(path, top)), default=None)
        with contextlib.suppress(SandboxError, OSError), contextlib.closing(PinnedPath(path)) as pin:
            status = os.fstat(pin.descriptor)
            if since and status.st_ctime >= since and stat.S_ISREG(status.st_mode) and status.st_mode & self._bits:
                _change_mode(pin, status.st_mode & ~self._bits)
                return True
        return False

    def _make_listable(self, folder: str, since: float) -> None:
        with contextlib.suppress(SandboxError, OSError), contextlib.closing(PinnedPath(folder)) as pin:
            status = os.fstat(pin.descriptor)
            if status.st_ctime >= since and _hides_files(status):
                _change_mode(pin, status.st_mode | _OWNER_LISTS)


def _hides_files(folder: os.stat_result) -> bool:
    """Return True if other users can run what is in the folder, while its owner cannot list it."""
    return bool(folder.st_mode & _OTHERS_ENTER) and folder.st_mode & _OWNER_LISTS != _OWNER_LISTS


def _change_mode(pin: PinnedPath, mode: int) -> None:
    """Change the mode of the very file that is held, whatever its path leads to by now."""
    os.chmod(f"/proc/self/fd/{pin.descriptor}", stat.S_IMODE(mode))
