"""How much a sandbox has added to the disks. No bind mount has a quota, so this is by looking."""

import contextlib
import functools
import operator
import os
import shutil
import time
from collections.abc import Collection, Iterable

from ...engines import Box
from ...engines.lookout import Alarm
from ...hostfs.scan import disk_use

_SLACK = 4 << 20
"""How much a sandbox at its limit may still write, so that it can start and clean up."""


class DiskMeter:
    """One for a sandbox's whole life. Others may write the same folders, so it counts no more than its boxes wrote."""

    def __init__(self, counts_all: bool = False) -> None:
        """For a volume, it counts all that is there, whoever wrote it."""
        self._counts_all = counts_all
        self.used = 0
        self.took = 0.0
        """The seconds that the last walk took."""
        self.walked = 0.0
        """The moment that it began."""
        self.elsewhere = 0
        """What it takes on the engine's own disk, and not on ours."""
        self._since: dict[str, float] = {}
        self._baselines: dict[str, int] = {}
        self._folders: list[str] = []
        self._synced: Collection[str] = ()
        self._free: dict[int, int] = {}
        self._tops: dict[int, str] = {}
        self._tolerated = self._by_earlier_boxes = self._was_elsewhere = 0
        self._earliest = self._latest = self._wanted = 0.0

    @property
    def rested(self) -> float:
        """No walk that is only asked for begins sooner, or a guest could keep a thread busy by asking."""
        return self.walked + 10 * self.took

    def include(self, folders: Iterable[str], synced: Collection[str] = ()) -> None:
        """Call it before each box starts.

        In a `synced` folder a file's next version lies beside it while it arrives, under a name that no guest can give.
        """
        self._by_earlier_boxes = self.used
        self._folders, self._synced = list(folders), synced
        self._since = dict.fromkeys(self._folders, time.time()) | self._since
        self._earliest = self._latest = self.walked = 0.0

    def look_soon(self) -> None:
        """Have the first check after `rested` walk the folders. A walk that has already begun does not count."""
        self._wanted = time.monotonic()

    def alarms(self, limit: int) -> list[Alarm]:
        """They ring before so much free space has gone since the last walk that it could be over."""
        share = (max(limit, self._tolerated) - self.used) // max(1, len(self._free))
        return [
            Alarm((_free_at, self._tops[device]), functools.partial(operator.ge, free - share))
            for device, free in self._free.items()
        ]

    def is_over(self, limit: int, skipped: Collection[str], box: Box, hurry: bool) -> bool:
        """Blocks. True once when the limit is reached, and again each time that it has grown further.

        Folders are walked only now and then, or when enough free space has gone for them to be over.
        """
        threshold = max(limit, self._tolerated)
        free, began = self._free_space(), time.monotonic()
        gone = sum(max(0, self._free.get(device, left) - left) for device, left in free.items())
        is_due = began >= self._latest or (self._wanted > self.walked and began >= self.rested)
        if not is_due and (
            self.used + gone + self.elsewhere - self._was_elsewhere < threshold
            or (began < self._earliest and not hurry)
        ):
            return False
        used = 0 if self._counts_all else box.deleted_bytes(list(free))
        for folder in self._folders:
            total, older = disk_use(folder, skipped, self._since[folder], with_drafts=folder not in self._synced)
            used += total if self._counts_all else total - self._baselines.setdefault(folder, older)
        if not self._counts_all and (written := box.written_bytes()) is not None:
            used = min(used, self._by_earlier_boxes + written)
        self._was_elsewhere = self.elsewhere
        self.used, self._free = max(0, used) + self._was_elsewhere, free
        took = self.took = time.monotonic() - began
        self.walked = began
        self._earliest, self._latest = began + 3 * took, began + max(10, 100 * took)
        self._tolerated = 0 if self.used < limit else self.used + _SLACK if self.used >= threshold else self._tolerated
        return self.used >= threshold

    def _free_space(self) -> dict[int, int]:
        free = {}
        for folder in self._folders:
            with contextlib.suppress(OSError):
                device = os.stat(folder).st_dev
                if device not in self._tops:
                    self._tops[device] = _top(folder, device)
                free[device] = shutil.disk_usage(folder).free
        return free


def _top(folder: str, device: int) -> str:
    """The highest folder on that disk with the same room, so that sandboxes there share one reading."""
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
