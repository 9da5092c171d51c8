"""Measure and remove folders that a guest has written. The worst that it can do is make a measurement incomplete."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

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


def remove_tree(folder: Path) -> None:
    """Remove a folder if it exists, without following any symlink.

    A guest may have left folders that are unreadable, or nested deeper than Python can recurse. `rm` removes those.
    """
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            if os.path.lexists(folder):
                subprocess.run([*command, "--", folder], stderr=subprocess.DEVNULL)


def empty_tree(folder: Path) -> None:
    """Remove everything in a folder. The folder itself stays, with the same inode."""
    with contextlib.suppress(FileNotFoundError):
        folder.chmod(folder.stat().st_mode | 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(Path(entry.path))
            else:
                os.unlink(entry.path)
