"""Walking a folder to learn what it takes on the disk. A guest can make the answer incomplete, and nothing worse."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from .safe_dir import TEMPORARY_NAME

_LEAST_SIZE = 1024
"""An empty file still takes an inode."""


def walk_disk_use(
    top: str, skipped: Collection[str], with_drafts: bool = True
) -> Iterator[tuple[str, os.stat_result, int]]:
    """Yield the path, the status and the bytes on disk of all that is below `top`. No link is followed.

    A folder comes before it is listed, and a file with several names comes once.
    """
    pending = [top]
    linked = set()
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                try:
                    found = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if (
                    entry.path in skipped
                    or found.st_ino in linked
                    or (not with_drafts and TEMPORARY_NAME.fullmatch(entry.name))
                ):
                    continue
                if stat.S_ISDIR(found.st_mode):
                    pending.append(entry.path)
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
                yield entry.path, found, max(found.st_blocks * 512, _LEAST_SIZE)


def disk_use(top: str, skipped: Collection[str], moment: float) -> tuple[int, int]:
    """The bytes on disk below `top`, and how many of them have not changed since `moment`."""
    total = older = 0
    for _, found, size in walk_disk_use(top, skipped):
        total += size
        older += size if found.st_ctime < moment else 0
    return total, older
