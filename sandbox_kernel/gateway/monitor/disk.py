"""Measure how much a sandbox has added to the disks. A bind mount cannot have a quota, so this walks its folders."""

import contextlib
import functools
import operator
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...engines import Box
from ...engines.poller import Watch
from ...hostfs.file_info import birth_time
from ...hostfs.folders import walk_disk_use
from ...text import format_size

LARGE = 1 << 20
"""Smaller files are not tracked: they are written in less time than a walk takes."""
QUIET = 10.0
"""The seconds without a change after which a file counts as finished."""
_SLACK = 4 << 20
"""How much a sandbox at its limit may still write, so that it can start and clean up."""
_RESERVE = 0.05
"""The fraction of a disk's free space that not even a rewrite may take."""
_WALK_INTERVAL = 2.0
"""Seconds after which a cheap walk is repeated whatever the free space is. Space that others free hides writes."""
_QUICK_WALK = 0.02
"""A walk that takes fewer seconds is repeated at the end of a cell, whatever the free space is."""
_SETUID_BITS = stat.S_ISUID | stat.S_ISGID


class Sighting(NamedTuple):
    """A file as one walk saw it. It is busy if it changed within the last QUIET seconds."""

    size: int
    is_busy: bool


class Rewrites:
    """Tells a rewrite from new data in one folder, so that the limit does not stop code halfway through a user's file.

    While files are being written, each may grow by its finished size before that counts. One new file may reach the
    size of the largest finished one, since it may be about to take that one's place.
    """

    def __init__(self) -> None:
        self.finished: dict[str, int] = {}
        """Each file's size when it was last whole."""
        self.last_seen: dict[str, Sighting] = {}
        self.is_under_way = False
        """True if a file that was whole is being written again."""

    def update(self, seen: Mapping[str, Sighting], has_cell_ended: bool) -> int:
        """Take in one walk, and return the growth that does not count until the writing stops.

        `seen` has all files that are large, or are in `last_seen`.
        """
        finished = {path: size for path, size in self.finished.items() if path in seen}
        for path, now in seen.items():
            before = self.last_seen.get(path, now)
            if has_cell_ended or now.size < before.size:
                finished[path] = max(finished.get(path, 0), before.size, now.size)
        self.is_under_way = any(seen[path].is_busy for path in finished)
        for path, now in seen.items():
            # In a loop over many files, the growth of the first must not stop the code inside the last.
            if not now.is_busy and not (self.is_under_way and path in finished):
                finished[path] = now.size
        grown = {path: seen[path].size - size for path, size in finished.items() if seen[path].size > size}
        newest = max((now.size for path, now in seen.items() if path not in finished), default=0)
        allowance = max(sum(finished[path] for path in grown), max(finished.values(), default=0))
        self.finished = finished
        self.last_seen = dict(seen)
        return min(sum(grown.values()) + newest, allowance)


@dataclass
class _Folder:
    """A folder that the sandbox writes."""

    path: str
    device: int
    since: float
    """When the sandbox got the folder."""
    free_then: int
    """The disk's free space at that time."""
    baseline: int | None = None
    """The folder's size at `since`. The first walk sets it."""
    added: int = 0
    postponed: int = 0
    """The part of `added` that does not count yet, because it may belong to a rewrite."""
    rewrites: Rewrites = field(default_factory=Rewrites)


@dataclass
class _Budget:
    """What the sandbox may add, in all or to one disk."""

    limit: int = 0
    used: int = 0
    tolerated: int = 0
    """After the limit was reached, the usage at which it counts as reached again."""

    @property
    def room(self) -> int:
        return max(self.limit, self.tolerated) - self.used

    def charge(self, used: int, folders: Collection[_Folder]) -> bool:
        """Set the usage. Return True if it has just reached the limit, or has grown since that was last reported."""
        self.used = used
        is_over = self.room + sum(folder.postponed for folder in folders) <= 0
        if is_over:
            self.tolerated = used + _SLACK
        # A file that is being rewritten has been emptied, and must be free to reach its size again.
        elif used < self.limit and not any(folder.rewrites.is_under_way for folder in folders):
            self.tolerated = 0
        return is_over


class DiskMeter:
    """The disk usage of one sandbox, over its whole life.

    Others may write to the same folders, so the meter never counts more than the sandbox's boxes have written.
    """

    def __init__(self, counts_all: bool = False) -> None:
        """With `counts_all`, as for a volume, count everything in the folders, whoever wrote it."""
        self._counts_all = counts_all
        self.took = 0.0
        """The seconds that the last walk took."""
        self.walked = 0.0
        """When the last walk began, by the monotonic clock."""
        self._remote_bytes = 0
        self.setuid_files: list[str] = []
        """The setuid and setgid files that the last walk met."""
        self._was_just_over = False
        self._total = _Budget()
        self._disks: dict[int, _Budget] = {}
        self._known: dict[str, _Folder] = {}
        self._folders: list[_Folder] = []
        self._synced: Collection[str] = ()
        self._free: dict[int, int] = {}
        self._disk_roots: dict[int, str] = {}
        self._by_earlier_boxes = 0
        self._charged_remote_bytes = 0
        self._next_walk_allowed = 0.0
        self._next_walk_due = 0.0
        self._walk_requested = 0.0

    @property
    def used(self) -> int:
        return self._total.used

    @property
    def is_full(self) -> bool:
        """True if the last walk found the limit reached, in all or on one disk."""
        return any(budget.used >= budget.limit for budget in (self._total, *self._disks.values()))

    @property
    def figures(self) -> str:
        """A phrase for the user that says what was written and what is allowed, for the limit that was reached."""
        for device, disk in self._disks.items():
            if disk.used >= disk.limit:
                folder = next((folder.path for folder in self._folders if folder.device == device), "its files")
                return (
                    f"{format_size(disk.used)} written to the disk that holds {folder}, where it may take "
                    f"{format_size(disk.limit)}, half of what was free, unless `disk` in sandbox.toml is set"
                )
        return f"{format_size(self.used)} written, where `disk` in sandbox.toml allows {format_size(self._total.limit)}"

    @property
    def rested(self) -> float:
        """The earliest time for a requested walk. Without this pause, a guest could keep a thread busy by asking."""
        return self.walked + 10 * self.took

    def include(
        self, folders: Iterable[str], synced: Collection[str] = (), disk_limits: Mapping[int, int] | None = None
    ) -> None:
        """Measure these folders from now on. Call this before each box starts.

        In a `synced` folder, files that are still arriving do not count. No guest can give a file such a name there.
        `disk_limits` are for single disks, by device number, and apply in addition to the limit for all of them.
        """
        self._by_earlier_boxes = self.used
        self._synced = synced
        self._folders = []
        for path in folders:
            with contextlib.suppress(OSError):
                if path not in self._known:
                    self._known[path] = _Folder(path, os.stat(path).st_dev, time.time(), _free_at(path))
                self._folders.append(self._known[path])
        self._disks = {device: self._disks.get(device, _Budget(limit)) for device, limit in (disk_limits or {}).items()}
        self._next_walk_allowed = 0.0
        self._next_walk_due = 0.0
        self.walked = 0.0

    def report_remote_use(self, size: int) -> None:
        """Take a reading of the bytes that the sandbox has on the engine's own disk. The next check counts it."""
        self._remote_bytes = size

    def look_soon(self) -> None:
        """Have the first check after `rested` walk the folders. A walk that has already begun does not count."""
        self._walk_requested = time.monotonic()

    def alarms(self, limit: int) -> list[Watch]:
        """Return a watch for each disk. It triggers once so much free space has gone that a limit may be reached."""
        self._total.limit = limit
        alarms = []
        by_device = self._free  # a walk in a thread may replace it meanwhile, even with an empty one
        for device, free in by_device.items():
            room = min(self._total.room // len(by_device), self._disks.get(device, self._total).room)
            alarms.append(Watch((_free_at, self._disk_roots[device]), functools.partial(operator.ge, free - room)))
        return alarms

    def is_over(self, limit: int, skipped: Collection[str], box: Box, hurry: bool) -> bool:
        """Return True when the limit is first reached, and again each time that the usage has grown. This blocks.

        The folders are walked only now and then, or when enough free space has gone for them to be over the limit.
        Pass `hurry` when the code has stopped: a file that looks half written then counts in full.
        """
        self._total.limit = limit
        # A writer that has only just been told to stop may not have, so its file is not taken for finished.
        has_cell_ended = hurry and not self._was_just_over
        self._was_just_over = False
        free = self._free_space()
        began = time.monotonic()
        is_wanted = self._walk_requested > self.walked or (has_cell_ended and self._should_walk_after_cell())
        is_due = began >= self._next_walk_due or (is_wanted and began >= self.rested)
        if not is_due and (not self._may_be_over(free) or (began < self._next_walk_allowed and not hurry)):
            return False
        self.setuid_files = []
        for folder in self._folders:
            postponed = folder.rewrites.update(self._measure(folder, skipped), has_cell_ended)
            is_disk_nearly_full = free.get(folder.device, 0) < folder.free_then * _RESERVE
            folder.postponed = 0 if hurry or is_disk_nearly_full else postponed
        self._was_just_over = self._charge(box, list(free))
        self._free = free
        self.took = time.monotonic() - began
        self.walked = began
        self._next_walk_allowed = began + 3 * self.took
        self._next_walk_due = began + max(_WALK_INTERVAL, 100 * self.took)
        return self._was_just_over

    def _should_walk_after_cell(self) -> bool:
        """Return True if a walk is quick, or the last one met a file halfway through a rewrite."""
        return self.took < _QUICK_WALK or any(folder.rewrites.is_under_way for folder in self._folders)

    def _may_be_over(self, free: Mapping[int, int]) -> bool:
        """Return True if enough free space has gone since the last walk for a limit to be reached."""
        gone = {device: max(0, self._free.get(device, left) - left) for device, left in free.items()}
        if sum(gone.values()) + self._remote_bytes - self._charged_remote_bytes >= self._total.room:
            return True
        return any(gone.get(device, 0) >= disk.room for device, disk in self._disks.items())

    def _measure(self, folder: _Folder, skipped: Collection[str]) -> dict[str, Sighting]:
        """Bring `folder.added` up to date. Return the files that matter for telling a rewrite."""
        total = 0
        unchanged = 0
        seen = {}
        changed = {}
        busy_after = max(folder.since, time.time() - QUIET)
        for path, status, size in walk_disk_use(folder.path, skipped, with_drafts=folder.path not in self._synced):
            total += size
            if status.st_ctime < folder.since:
                unchanged += size
            elif folder.baseline is None and (size >= LARGE or not status.st_size):
                changed[path] = size
            if size >= LARGE or path in folder.rewrites.last_seen:
                seen[path] = Sighting(size, status.st_ctime >= busy_after)
            if status.st_mode & _SETUID_BITS and stat.S_ISREG(status.st_mode):
                self.setuid_files.append(path)
        if folder.baseline is None:
            old = {path: size for path, size in changed.items() if _existed_at(path, folder.since)}
            folder.baseline = unchanged + sum(old.values())
            if old:  # the code has already begun on these, so only the disk's free space tells how large they were
                emptied = max(0, total - (folder.free_then - _free_at(folder.path)) - folder.baseline)
                folder.baseline += emptied
                folder.rewrites.finished = {path: size + emptied for path, size in old.items()}
        folder.added = total if self._counts_all else total - folder.baseline
        return seen

    def _charge(self, box: Box, devices: list[int]) -> bool:
        """Bring each budget up to date. Return True if any is newly over."""
        deleted = {} if self._counts_all else {device: box.deleted_bytes([device]) for device in devices}
        written = None if self._counts_all else box.written_bytes()

        def added(folders: Collection[_Folder]) -> int:
            size = sum(folder.added for folder in folders)
            size += sum(deleted.get(device, 0) for device in {folder.device for folder in folders})
            return max(0, size if written is None else min(size, self._by_earlier_boxes + written))

        self._charged_remote_bytes = self._remote_bytes
        is_over = self._total.charge(added(self._folders) + self._charged_remote_bytes, self._folders)
        for device, disk in self._disks.items():
            on_disk = [folder for folder in self._folders if folder.device == device]
            is_over |= disk.charge(added(on_disk), on_disk)
        return is_over

    def _free_space(self) -> dict[int, int]:
        free = {}
        for folder in self._folders:
            with contextlib.suppress(OSError):
                if folder.device not in self._disk_roots:
                    self._disk_roots[folder.device] = _disk_root(folder.path, folder.device)
                free[folder.device] = shutil.disk_usage(folder.path).free
        return free


def _existed_at(path: str, moment: float) -> bool:
    with contextlib.suppress(OSError):
        return (birth_time(None, path) or moment) < moment
    return False


def _disk_root(folder: str, device: int) -> str:
    """Return the highest folder on the same disk with the same capacity, so that sandboxes share one watch."""
    size = shutil.disk_usage(folder).total
    with contextlib.suppress(OSError):
        while (above := os.path.dirname(folder)) != folder:
            if (os.stat(above).st_dev, shutil.disk_usage(above).total) != (device, size):
                break
            folder = above
    return folder


def _free_at(folder: str) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0
