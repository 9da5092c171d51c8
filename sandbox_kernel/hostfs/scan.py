"""Measuring a folder. A guest can make the answer incomplete, and nothing worse."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from .tree import DRAFT

_LEAST_SIZE = 1024


def disk_use(top: str, skipped: Collection[str], moment: float, with_drafts: bool = True) -> tuple[int, int]:
    """The bytes on disk below `top`, and how many of them have not changed since `moment`."""
    total = older = 0
    pending, linked = [top], set()
    while pending:
        for entry in _entries(pending.pop()):
            with contextlib.suppress(OSError):
                found = entry.stat(follow_symlinks=False)
                if entry.path in skipped or found.st_ino in linked or (not with_drafts and DRAFT.fullmatch(entry.name)):
                    continue
                if stat.S_ISDIR(found.st_mode):
                    pending.append(entry.path)
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
                size = max(found.st_blocks * 512, _LEAST_SIZE)  # an empty file takes an inode
                total += size
                older += size if found.st_ctime < moment else 0
    return total, older


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries
