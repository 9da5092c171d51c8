"""Tracking the mounts that protect files, so that they can be made again.

A mount over a file disappears when the host replaces that file, as most editors do when they save.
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
class _ProtectedPath:
    """A path on the host, the inode that is mounted over, and where the guest sees it."""

    path: str
    inode: int | None
    targets: list[str]
    hidden: bool
    stand_in: str = ""
    last_inode: int | None = None
    """The inode from before the path disappeared, as it does when the workspace is moved."""

    def overmount(self, target: str, status: os.stat_result) -> Overmount:
        if self.stand_in:
            return Overmount(target, status.st_ino, "stand-in", self.stand_in)
        if not self.hidden:
            return Overmount(target, status.st_ino, "read-only")
        return Overmount(target, status.st_ino, "empty folder" if stat.S_ISDIR(status.st_mode) else "empty file")

    def watch(self) -> Watch:
        """Watch the path's whole stamp, since a later file may be given the same inode between two readings."""
        return Watch((entry_stamp, self.path), lambda status: (status[0] if status else None) != self.inode)


class ProtectedMounts:
    """The host paths that one box has read-only, hidden or replaced by a stand-in."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stand_ins = set(plan.mount_plan.stand_in_mounts)
        self._paths: list[_ProtectedPath] = []
        for path in _read_only_paths(plan):
            targets = [mount.target for mount in plan.box.spec.mounts if mount.source == path]
            self._paths.append(_ProtectedPath(path, plan.mount_plan.pins[path].inode[1], targets, hidden=False))
        for mask in plan.box.spec.masks:
            self._paths.append(_ProtectedPath(mask.hidden, _inode(mask.hidden), [mask.target], hidden=True))
        for mount in filter(self._is_mounted, plan.mount_plan.stand_in_mounts):
            self._paths.append(_for_stand_in(mount, _inode(mount.file)))
        self._changes_seen = -1
        self._pins = {each.path: _pin(each.path) for each in self._paths}

    def follow_move(self, plan: Plan) -> None:
        """Switch to the plan for the same box's moved workspace. The mounts have moved with their files."""
        relocate = plan.mount_plan.relocate
        self._plan = plan
        self._stand_ins = {mount.moved(relocate) for mount in self._stand_ins}
        self._pins = {relocate(path): pin for path, pin in self._pins.items()}
        self._paths = [
            replace(each, path=relocate(each.path), inode=each.inode or each.last_inode) for each in self._paths
        ]

    def follow_credentials(self) -> None:
        """Bring the stand-ins up to date. A new credential file then counts as replaced. Blocks."""
        masked = self._plan.mount_plan.masked
        masked.refresh()
        changes = masked.changes
        if changes != self._changes_seen:
            folders = self._plan.mount_plan.folders  # a later plan may have others, which this box lacks
            new = [
                mount for folder in folders for mount in masked.stand_in_mounts(folder) if mount not in self._stand_ins
            ]
            self._stand_ins.update(new)
            self._paths = [*self._paths, *(_for_stand_in(mount, None) for mount in new if self._is_mounted(mount))]
            self._changes_seen = changes

    def are_credentials_current(self) -> bool:
        masked = self._plan.mount_plan.masked
        return masked.is_current() and (masked.changes == self._changes_seen or not masked.files)

    def is_credential_file(self, path: str) -> bool:
        return any(mount.file == path for mount in self._stand_ins)

    def has_changed_again(self, path: str) -> bool:
        """Return True if the file was replaced again since `take_replaced`. It then counts as unprotected."""
        changed = [each for each in self._paths if each.path == path and each.inode != _inode(path)]
        for each in changed:
            each.inode = None
        return bool(changed)

    def _is_mounted(self, mount: StandInMount) -> bool:
        """Return True if the box gets this stand-in by a mount. The workspace sync sends the others."""
        return not (self._plan.box.synced and within(mount.real, self._plan.workspace.path))

    def close(self) -> None:
        self._pins.clear()

    def any_replaced(self) -> bool:
        return any(_inode(each.path) != each.inode for each in self._paths)

    def watches(self) -> list[Watch]:
        """Return the watches that trigger when a protected path is replaced."""
        return [each.watch() for each in self._paths]

    def take_replaced(self) -> dict[str, list[Overmount] | None]:
        """Return the mounts that would protect each replaced path again. The paths then count as protected.

        The value is None for a symlink, which no mount can protect.
        """
        found: dict[str, list[Overmount] | None] = {}
        for each in self._paths:
            status = _lstat(each.path)
            # If a credential file has become a symlink, its target gets its own stand-in.
            needs_mount = status and (stat.S_ISREG(status.st_mode) or not each.stand_in)
            if status and needs_mount and status.st_ino != each.inode:
                if stat.S_ISLNK(status.st_mode):
                    found[each.path] = None
                else:
                    mounts = [each.overmount(target, status) for target in each.targets]
                    found[each.path] = [*(found.get(each.path) or ()), *mounts]
                self._pins[each.path] = _pin(each.path)
            each.last_inode = None if status else each.inode or each.last_inode
            each.inode = status.st_ino if status else None
        return found


def _for_stand_in(mount: StandInMount, inode: int | None) -> _ProtectedPath:
    return _ProtectedPath(mount.file, inode, list(mount.targets), True, mount.stand_in)


def _pin(path: str) -> PinnedPath | None:
    """Keep a file open, so that a file which replaces it cannot be given the same inode."""
    try:
        return PinnedPath(path)
    except SandboxError:
        return None


def _read_only_paths(plan: Plan) -> list[str]:
    """List the paths that are mounted read-only inside a folder that the guest also sees."""
    if plan.box.synced:  # the workspace sync protects them itself
        return []
    stand_ins = {mount.real for mount in plan.mount_plan.stand_in_mounts}
    in_place = [extra.source for extra in plan.extra_mounts if not extra.writable and extra.source == extra.target]
    paths = dict.fromkeys([*plan.mount_plan.protected, *(path for path in in_place if path not in stand_ins)])
    return [path for path in paths if any(path.startswith(f"{top}/") for top in plan.mount_plan.exposed)]


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _inode(path: str) -> int | None:
    return found.st_ino if (found := _lstat(path)) else None
