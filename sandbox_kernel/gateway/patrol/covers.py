"""Keeping protected files protected.

A mount over a file vanishes when the host replaces that file, as most editors do when they save.
"""

import os
import stat
from dataclasses import dataclass

from ...engines import Cover
from ...engines.lookout import Alarm, entry
from ...errors import SandboxError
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


def _hold(path: str) -> Pin | None:
    """While a file is open, its successor cannot be given the same inode."""
    try:
        return Pin(path)
    except SandboxError:
        return None


def _is_exposed(path: str, plan: Plan) -> bool:
    return any(path.startswith(f"{top}/") for top in plan.sharing.exposed)


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _inode(path: str) -> int | None:
    return found.st_ino if (found := _lstat(path)) else None
