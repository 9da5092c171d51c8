"""Noticing new files of the kinds that the host runs."""

import math
import os
import time
from collections.abc import Callable, Iterable

from ...engines.poller import entry_stamp
from ...hostfs.search import shared_search
from ...planning import Plan
from ...policy.autorun_files import is_unprotected


class AutorunFileDetector:
    """One for a sandbox's whole life."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str | None]] = set()
        self._tops: dict[str, tuple[int, int] | None] = {}
        self._unprotect: tuple[str, ...] = ()
        self._latest = self._taken = 0.0

    def include(self, plan: Plan) -> None:
        self._unprotect = plan.settings.profile.unprotect
        for top, hooks in plan.mount_plan.exposed.items():
            if top not in self._tops:
                self._known |= set(map(_identity, hooks))
        self._tops = {top: entry_stamp(top) for top in plan.mount_plan.exposed}
        self._latest = time.monotonic() + 2

    def follow_move(self, where: Callable[[str], str]) -> None:
        """Keep what has been reported from being reported again at its new path."""
        self._known = {(where(path), link) for path, link in self._known}

    @property
    def looked(self) -> float:
        return self._taken if self._tops else math.inf

    def are_likely(self) -> bool:
        return any(entry_stamp(top) != then for top, then in self._tops.items())

    def are_due(self) -> bool:
        return bool(self._tops) and time.monotonic() > self._latest

    def take(self, is_quick: bool) -> list[str]:
        """Blocks. Those that have appeared since the last call."""
        began = time.monotonic()
        new = []
        for top in self._tops:
            self._tops[top] = entry_stamp(top)
            for found in set(map(_identity, self._wanted(top, shared_search(top).run(is_quick).autorun))) - self._known:
                self._known.add(found)
                new.append(found[0])
        self._taken = began
        if not is_quick:
            self._latest = began + max(5, 500 * (time.monotonic() - began))
        return sorted(new)

    def _wanted(self, top: str, hooks: Iterable[str]) -> list[str]:
        return [path for path in hooks if not is_unprotected(os.path.relpath(path, top), self._unprotect)]


def _identity(path: str) -> tuple[str, str | None]:
    """A hook that is a link cannot be made read-only, so where it leads is part of what it is."""
    try:
        return path, os.readlink(path)
    except OSError:
        return path, None
