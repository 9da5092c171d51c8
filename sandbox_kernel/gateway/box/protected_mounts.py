"""Keeping protected files protected.

A mount over a file vanishes when the host replaces that file, as most editors do when they save.
"""

import os
import stat
from dataclasses import dataclass, replace

from ...engines import Overmount
from ...engines.poller import Watch, entry_stamp
from ...errors import SandboxError
from ...planning import PinnedPath, Plan
from ...planning.masking import StandInMount
from ...policy.folders import within


@dataclass
class _Covered:
    path: str
    inode: int | None
    targets: list[str]
    hidden: bool
    stand_in: str = ""
    last_inode: int | None = None
    """What was there before the path led nowhere, as it does once the workspace has been moved."""

    def cover(self, target: str, now: os.stat_result) -> Overmount:
        if self.stand_in:
            return Overmount(target, now.st_ino, "stand-in", self.stand_in)
        if not self.hidden:
            return Overmount(target, now.st_ino, "read-only")
        return Overmount(target, now.st_ino, "empty folder" if stat.S_ISDIR(now.st_mode) else "empty file")

    def alarm(self) -> Watch:
        """By its stamp, since a third file may be given the first one's inode between two readings."""
        return Watch((entry_stamp, self.path), lambda now: (now[0] if now else None) != self.inode)


class ProtectedMounts:
    """What one box has a mount over."""

    def __init__(self, plan: Plan) -> None:
        spec, pins = plan.box.spec, plan.mount_plan.pins
        in_place = [extra.source for extra in plan.extra_mounts if not extra.writable and extra.source == extra.target]
        in_place = [path for path in in_place if all(path != spot.real for spot in plan.mount_plan.stand_in_mounts)]
        protected = [path for path in dict.fromkeys((*plan.mount_plan.protected, *in_place)) if _is_exposed(path, plan)]
        protected = protected if not plan.box.synced else []  # a sync protects them by itself
        self._all = [
            _Covered(path, pins[path].inode[1], [mount.target for mount in spec.mounts if mount.source == path], False)
            for path in protected
        ]
        self._all += [_Covered(mask.hidden, _inode(mask.hidden), [mask.target], True) for mask in spec.masks]
        self._plan = plan
        self._spots = set(plan.mount_plan.stand_in_mounts)
        self._all += [
            _for_spot(spot, _inode(spot.file)) for spot in plan.mount_plan.stand_in_mounts if self._is_mounted(spot)
        ]
        self._changes_seen = -1
        self._held = {covered.path: _hold(covered.path) for covered in self._all}

    def follow_move(self, plan: Plan) -> None:
        """Go on for the same box, under the plan for its moved workspace. Its mounts have moved with their files."""
        where = plan.mount_plan.relocate
        self._plan = plan
        self._spots = {spot.moved(where) for spot in self._spots}
        self._held = {where(path): pin for path, pin in self._held.items()}
        self._all = [replace(each, path=where(each.path), inode=each.inode or each.last_inode) for each in self._all]

    def follow_credentials(self) -> None:
        """Blocks. Bring the stand-ins up to date. A credential file that is new then counts as replaced."""
        masked = self._plan.mount_plan.masked
        masked.refresh()
        if (changes := masked.changes) != self._changes_seen:
            folders = self._plan.mount_plan.folders  # a later plan may have others, which this box lacks
            new = [spot for folder in folders for spot in masked.stand_in_mounts(folder) if spot not in self._spots]
            self._spots.update(new)
            self._all = [*self._all, *(_for_spot(spot, None) for spot in new if self._is_mounted(spot))]
            self._changes_seen = changes

    def are_credentials_current(self) -> bool:
        masked = self._plan.mount_plan.masked
        return masked.is_current() and (masked.changes == self._changes_seen or not masked.files)

    def is_credential_file(self, path: str) -> bool:
        return any(spot.file == path for spot in self._spots)

    def has_changed_again(self, path: str) -> bool:
        """Whether the file is no longer the one that `take_replaced` found. If so, it counts as not covered."""
        changed = [covered for covered in self._all if covered.path == path and covered.inode != _inode(path)]
        for covered in changed:
            covered.inode = None
        return bool(changed)

    def _is_mounted(self, spot: StandInMount) -> bool:
        """Whether the box has that file by a mount. A sync sends the stand-in by itself."""
        return not (self._plan.box.synced and within(spot.real, self._plan.workspace.path))

    def close(self) -> None:
        self._held.clear()

    def any_replaced(self) -> bool:
        return any(_inode(covered.path) != covered.inode for covered in self._all)

    def alarms(self) -> list[Watch]:
        return [covered.alarm() for covered in self._all]

    def take_replaced(self) -> dict[str, list[Overmount] | None]:
        """How to cover each again, or None for a link, which no mount can. They then count as covered."""
        found: dict[str, list[Overmount] | None] = {}
        for covered in self._all:
            now = _lstat(covered.path)
            needs_cover = now and (stat.S_ISREG(now.st_mode) or not covered.stand_in)  # a link's target gets its own
            if now and needs_cover and now.st_ino != covered.inode:
                covers = [covered.cover(target, now) for target in covered.targets]
                found[covered.path] = None if stat.S_ISLNK(now.st_mode) else [*(found.get(covered.path) or ()), *covers]
                self._held[covered.path] = _hold(covered.path)
            covered.last_inode = None if now else covered.inode or covered.last_inode
            covered.inode = now.st_ino if now else None
        return found


def _for_spot(spot: StandInMount, inode: int | None) -> _Covered:
    return _Covered(spot.file, inode, list(spot.targets), True, spot.stand_in)


def _hold(path: str) -> PinnedPath | None:
    """While a file is open, its successor cannot be given the same inode."""
    try:
        return PinnedPath(path)
    except SandboxError:
        return None


def _is_exposed(path: str, plan: Plan) -> bool:
    return any(path.startswith(f"{top}/") for top in plan.mount_plan.exposed)


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _inode(path: str) -> int | None:
    return found.st_ino if (found := _lstat(path)) else None
