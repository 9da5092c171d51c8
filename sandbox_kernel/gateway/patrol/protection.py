"""Keeping protected files protected, and noticing new ones.

A mount over a file vanishes when the host replaces that file, as most editors do when they save.
"""

import math
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ...engines import Cover
from ...engines.lookout import Alarm, entry
from ...errors import SandboxError
from ...hostfs.scan import find_hooks
from ...policy.hooks import is_unprotected
from ..planning import Pin, Plan


@dataclass
class _Covered:
    path: str
    inode: int | None
    targets: list[str]
    hidden: bool

    def cover(self, target: str, now: os.stat_result) -> Cover:
        if not self.hidden:
            return Cover(target, now.st_ino, "read-only")
        return Cover(target, now.st_ino, "empty folder" if stat.S_ISDIR(now.st_mode) else "empty file")

    def alarm(self) -> Alarm:
        """By its stamp, since a third file may be given the first one's inode between two readings."""
        return Alarm((entry, self.path), lambda now: (now[0] if now else None) != self.inode)


class Covers:
    """What one box has a mount over."""

    def __init__(self, plan: Plan) -> None:
        spec, pins = plan.box.spec, plan.sharing.pins
        in_place = [extra.source for extra in plan.extras if not extra.writable and extra.source == extra.target]
        protected = [path for path in dict.fromkeys((*plan.sharing.protected, *in_place)) if _is_exposed(path, plan)]
        protected = protected if not plan.box.synced else []  # a sync protects them by itself
        self._all = [
            _Covered(path, pins[path].inode[1], [mount.target for mount in spec.mounts if mount.source == path], False)
            for path in protected
        ]
        self._all += [_Covered(mask.hidden, _inode(mask.hidden), [mask.target], True) for mask in spec.masks]
        self._held = {covered.path: _hold(covered.path) for covered in self._all}

    def close(self) -> None:
        self._held.clear()

    def any_replaced(self) -> bool:
        return any(_inode(covered.path) != covered.inode for covered in self._all)

    def alarms(self) -> list[Alarm]:
        return [covered.alarm() for covered in self._all]

    def take_replaced(self) -> dict[str, list[Cover] | None]:
        """How to cover each again, or None for a link, which no mount can. They then count as covered."""
        found: dict[str, list[Cover] | None] = {}
        for covered in self._all:
            now = _lstat(covered.path)
            if now and now.st_ino != covered.inode:
                covers = [covered.cover(target, now) for target in covered.targets]
                found[covered.path] = None if stat.S_ISLNK(now.st_mode) else [*(found.get(covered.path) or ()), *covers]
                self._held[covered.path] = _hold(covered.path)
            covered.inode = now.st_ino if now else None
        return found


class NewHooks:
    """One for a sandbox's whole life."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str | None]] = set()
        self._tops: dict[str, int | None] = {}
        self._unprotect: tuple[str, ...] = ()
        self._latest = self._taken = 0.0

    def include(self, plan: Plan) -> None:
        self._unprotect = plan.settings.profile.unprotect
        for top, hooks in plan.sharing.exposed.items():
            if top not in self._tops:
                self._known |= set(map(_identity, hooks))
        self._tops = {top: _changed(top) for top in plan.sharing.exposed}
        self._latest = time.monotonic() + 2

    @property
    def looked(self) -> float:
        return self._taken if self._tops else math.inf

    def are_likely(self) -> bool:
        return any(_changed(top) != changed for top, changed in self._tops.items())

    def are_due(self) -> bool:
        return bool(self._tops) and time.monotonic() > self._latest

    def take(self) -> list[str]:
        """Blocks. Those that have appeared since the last call."""
        began, new = time.monotonic(), []
        for top in self._tops:
            self._tops[top] = _changed(top)
            for found in set(map(_identity, self._wanted(top, find_hooks(top).hooks))) - self._known:
                self._known.add(found)
                new.append(found[0])
        self._taken, self._latest = began, began + max(5, 500 * (time.monotonic() - began))
        return sorted(new)

    def _wanted(self, top: str, hooks: Iterable[str]) -> list[str]:
        return [path for path in hooks if not is_unprotected(os.path.relpath(path, top), self._unprotect)]


def _hold(path: str) -> Pin | None:
    """While a file is open, its successor cannot be given the same inode."""
    try:
        return Pin(path)
    except SandboxError:
        return None


def _is_exposed(path: str, plan: Plan) -> bool:
    return any(path.startswith(f"{top}/") for top in plan.sharing.exposed)


def _identity(path: str) -> tuple[str, str | None]:
    """A hook that is a link cannot be made read-only, so where it leads is part of what it is."""
    try:
        return path, os.readlink(path)
    except OSError:
        return path, None


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _inode(path: str) -> int | None:
    return found.st_ino if (found := _lstat(path)) else None


def _changed(path: str) -> int | None:
    return found.st_ctime_ns if (found := _lstat(path)) else None
