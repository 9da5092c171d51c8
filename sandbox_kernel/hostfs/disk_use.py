"""Measure the disk space that a folder takes. The worst that a guest can do is make the result incomplete."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from .safe_dir import TEMPORARY_NAME

_MIN_SIZE = 1024
"""The least that an entry counts for, because even an empty file takes an inode."""


def walk_disk_use(
    top: str, skipped: Collection[str], with_drafts: bool = True
) -> Iterator[tuple[str, os.stat_result, int]]:
    """Yield the path, the status and the bytes on disk of everything below `top`. No symlink is followed.

    A folder is yielded before it is listed. A file with several hard links is yielded once. `skipped` holds full paths.
    Without `with_drafts`, our own unfinished temporary files are left out.
    """
    pending = [top]
    seen_inodes = set()
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if (
                    entry.path in skipped
                    or status.st_ino in seen_inodes
                    or (not with_drafts and TEMPORARY_NAME.fullmatch(entry.name))
                ):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    pending.append(entry.path)
                elif status.st_nlink > 1:
                    seen_inodes.add(status.st_ino)
                yield entry.path, status, max(status.st_blocks * 512, _MIN_SIZE)


def disk_use(top: str, skipped: Collection[str], moment: float) -> tuple[int, int]:
    """Return the bytes on disk below `top`, and how many of them have not changed since `moment`."""
    total = 0
    older = 0
    for _, status, size in walk_disk_use(top, skipped):
        total += size
        if status.st_ctime < moment:
            older += size
    return total, older
