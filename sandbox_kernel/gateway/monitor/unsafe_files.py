"""Find the files that a guest has left in the user's folders and that are unsafe on the host.

Autorun files, such as Git hooks, are run by the host without being asked. New ones are reported to the user.

Setuid and setgid bits are cleared. The system call filter refuses setuid, but that is not enough. It must allow
`chmod g+s`, which is ordinary on a folder. And in a named image the filter is installed by that image's own Python,
which may be hostile.
"""

import contextlib
import math
import os
import stat
import time
from collections.abc import Callable

from ...engines.poller import entry_stamp
from ...errors import SandboxError
from ...hostfs.folders import walk_disk_use
from ...hostfs.search import shared_search
from ...planning import PinnedPath, Plan
from ...policy.autorun_files import is_unprotected
from ...policy.folders import within

_OWNER_LISTS = stat.S_IRUSR | stat.S_IXUSR
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH


class AutorunFileDetector:
    """The autorun files in a sandbox's writable folders. One detector serves the sandbox's whole life."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str | None]] = set()
        self._tops: dict[str, tuple[int, int] | None] = {}
        """Each watched folder, with its stamp at the last search."""
        self._unprotect: tuple[str, ...] = ()
        self._full_search_due = 0.0
        self._last_search = 0.0

    def include(self, plan: Plan) -> None:
        """Watch this plan's folders. The files that a folder had when it was first included are not reported."""
        self._unprotect = plan.settings.profile.unprotect
        for top, paths in plan.mount_plan.exposed.items():
            if top not in self._tops:
                self._known |= set(map(_identity, paths))
        self._tops = {top: entry_stamp(top) for top in plan.mount_plan.exposed}
        self._full_search_due = time.monotonic() + 2

    def follow_move(self, new_path_of: Callable[[str], str]) -> None:
        """Keep what has been reported from being reported again at its new path."""
        self._known = {(new_path_of(path), target) for path, target in self._known}

    @property
    def last_search(self) -> float:
        """When the last search began, by the monotonic clock. It is infinite if there is nothing to search."""
        return self._last_search if self._tops else math.inf

    def are_likely(self) -> bool:
        """Return True if the top level of a folder has changed since the last search."""
        return any(entry_stamp(top) != stamp for top, stamp in self._tops.items())

    def are_due(self) -> bool:
        """Return True if it is time for a full search."""
        return bool(self._tops) and time.monotonic() > self._full_search_due

    def take(self, is_quick: bool) -> list[str]:
        """Search the folders, and return the autorun files that have appeared since the last call. This blocks."""
        began = time.monotonic()
        new = []
        tops = self._tops  # `include` may replace it meanwhile, and the new one must not get the old folders
        for top in tops:
            tops[top] = entry_stamp(top)
            paths = shared_search(top).run(is_quick).autorun
            wanted = (path for path in paths if not is_unprotected(os.path.relpath(path, top), self._unprotect))
            found = set(map(_identity, wanted))
            new += [path for path, _ in found - self._known]
            self._known |= found
        self._last_search = began
        if not is_quick:
            self._full_search_due = began + max(5, 500 * (time.monotonic() - began))  # at most 0.2% of the time
        return sorted(new)


def _identity(path: str) -> tuple[str, str | None]:
    """Return a path, and its target if it is a symlink. A symlink cannot be made read-only, so a new target is news."""
    try:
        return path, os.readlink(path)
    except OSError:
        return path, None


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
