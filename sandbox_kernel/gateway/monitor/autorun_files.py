"""Detect new autorun files, which are the files that the host runs without being asked, such as Git paths."""

import math
import os
import time
from collections.abc import Callable

from ...engines.poller import entry_stamp
from ...hostfs.search import shared_search
from ...planning import Plan
from ...policy.autorun_files import is_unprotected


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
    def looked(self) -> float:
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
        for top in self._tops:
            self._tops[top] = entry_stamp(top)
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
