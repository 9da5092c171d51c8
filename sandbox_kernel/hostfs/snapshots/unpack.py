"""Making a folder from a manifest, where no guest can reach it yet."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path

from ..tree import copy_content
from .blobs import Blobs, damaged
from .capture import Seen
from .manifest import Entry, Manifest


def unpack(blobs: Blobs, manifest: Manifest, target: Path, read_only: bool = False) -> Seen:
    """`target` must not exist. Links are made last, so no path can lead through one.

    Files that will only ever be read are hard links to the store's, where those have the right mode and time.
    """
    seen: Seen = {}
    target.mkdir(0o755)
    top = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
    try:
        room = shutil.disk_usage(target).free // 2
        for path, entry in manifest.items():
            if entry.kind == "folder":
                os.mkdir(path, dir_fd=top)
            elif entry.kind == "file" and not (read_only and _link(blobs, entry, path, top)):
                if (room := room - entry.size) < 0:
                    raise OSError(errno.ENOSPC, "It would take more than half of the disk's free space")
                seen[_copy(blobs, entry, path, top)] = entry
        for path, entry in reversed(manifest.items()):
            if entry.kind == "link":
                os.symlink(entry.content, path, dir_fd=top)
            elif entry.kind == "folder":
                os.chmod(path, entry.mode, dir_fd=top)
            if entry.kind != "file":
                os.utime(path, ns=(entry.modified, entry.modified), dir_fd=top, follow_symlinks=False)
    finally:
        os.close(top)
    return seen


def stored(blobs: Blobs, entry: Entry) -> os.stat_result:
    with contextlib.suppress(FileNotFoundError):
        if (found := os.stat(blobs.object(entry.content))).st_size == entry.size:
            return found
    raise damaged(blobs.object(entry.content))


def _link(blobs: Blobs, entry: Entry, path: str, top: int) -> bool:
    found = stored(blobs, entry)
    if (stat.S_IMODE(found.st_mode), found.st_mtime_ns) == (entry.mode, entry.modified):
        with contextlib.suppress(OSError):  # it has too many already, or the file system has none
            os.link(blobs.object(entry.content), path, dst_dir_fd=top)
            return True
    return False


def _copy(blobs: Blobs, entry: Entry, path: str, top: int) -> tuple[int, int]:
    stored(blobs, entry)
    with (
        open(blobs.object(entry.content), "rb") as original,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=top), "wb") as file,
    ):
        copy_content(original, file, entry.size)
        os.fchmod(file.fileno(), entry.mode)
        os.utime(file.fileno(), ns=(entry.modified, entry.modified))
        return (found := os.fstat(file.fileno())).st_ino, found.st_ctime_ns
