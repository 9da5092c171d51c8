"""Reading a folder that a guest may be writing. No link is followed, and only regular files are opened."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...errors import SandboxError
from ...hostfs.safe_dir import SafeDir, copy_content
from ...text import printable
from . import manifest as manifests
from .blobs import BlobBatch, Blobs, damaged_store_error
from .manifest import Manifest, ManifestEntry

DigestCache = dict[tuple[int, int], ManifestEntry]
"""Files that have been read, by inode and change time. No guest can set that time."""

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TICK = 20_000_000
"""A file that changed this lately could change again and keep its time."""
_SYNC_FILE_RANGE = getattr(ctypes.CDLL(None), "sync_file_range", None)
_WAIT_BEFORE_AND_WRITE = 3
_RACES = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)


class FolderCapture:
    def __init__(self, batch: BlobBatch, earlier: DigestCache, skip: Callable[[str], bool], shown_as: str) -> None:
        self.seen: DigestCache = {}
        self._batch, self._earlier, self._skip, self._shown_as = batch, earlier, skip, shown_as
        self._found: Manifest = {}
        self._hiding: set[str] | None = None
        """In an overlay: the paths at which nothing of the folder below shows."""
        self._owner: int | None = None
        """Root can read what its guest cannot, and must not save that for it."""
        self._size = 0
        self._began = time.time_ns()

    def folder(self, path: str, below: Manifest | None = None) -> Manifest:
        """With `below`, the folder is the upper one of an overlay on that."""
        self._hiding = None if below is None else set()
        with SafeDir(path) as tree, tree.descriptor() as top:
            self._owner = os.fstat(top).st_uid if os.geteuid() == 0 else None
            self._walk(top, "")
        for place, found in (below or {}).items():
            assert self._hiding is not None
            if place in self._hiding or place.rpartition("/")[0] in self._hiding or self._skip(place):
                self._hiding.add(place)
            else:
                self._found.setdefault(place, found)
        if len(self._found) > manifests.MAX_ENTRIES or manifests.size_of(self._found) > manifests.MAX_SIZE:
            raise manifests.too_large(self._shown_as)
        return dict(sorted(self._found.items()))

    def _walk(self, folder: int, prefix: str) -> None:
        with os.scandir(folder) as items:
            for item in items:
                if self._skip(path := prefix + item.name):
                    continue
                if len(self._found) >= manifests.MAX_ENTRIES or (len(path) > 150 and not manifests.fits(path)):
                    raise manifests.too_large(self._shown_as)
                try:
                    self._take(folder, item.name, path, item.stat(follow_symlinks=False))
                except PermissionError:
                    message = printable(f"{self._shown_as}/{path} cannot be read, so it cannot be saved.")
                    raise SandboxError("permission_denied", message, "Run `chmod -R u+rX` on it.") from None
                except OSError as error:
                    if error.errno not in _RACES:
                        raise

    def _take(self, folder: int, name: str, path: str, found: os.stat_result) -> None:
        if self._hiding is not None and not stat.S_ISDIR(found.st_mode):
            self._hiding.add(path)
        if stat.S_ISREG(found.st_mode):
            if (size := self._size + found.st_size) > manifests.MAX_SIZE:
                raise manifests.too_large(self._shown_as)
            key, self._size = (found.st_ino, found.st_ctime_ns), size
            self._found[path] = self._earlier.get(key) or self.seen.get(key) or self._read(folder, name, found)
            # A file system that keeps whole seconds has a longer tick.
            if found.st_ctime_ns < self._began - (_TICK if found.st_ctime_ns % 10**9 else 2 * 10**9):
                self.seen[key] = self._found[path]
        elif stat.S_ISLNK(found.st_mode):
            self._found[path] = manifests.entry("link", 0o777, 0, found.st_mtime_ns, os.readlink(name, dir_fd=folder))
        elif stat.S_ISDIR(found.st_mode):
            inner = os.open(name, _FOLDER, dir_fd=folder)
            try:
                self._check_readable(os.fstat(inner), stat.S_IROTH | stat.S_IXOTH)
                self._found[path] = manifests.entry("folder", found.st_mode, 0, found.st_mtime_ns)
                if self._hiding is not None and _is_opaque(inner):
                    self._hiding.add(path)
                self._walk(inner, f"{path}/")
            finally:
                os.close(inner)

    def _read(self, folder: int, name: str, listed: os.stat_result) -> ManifestEntry:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            if not stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                raise OSError(errno.EINVAL, "It is no longer a file")
            self._check_readable(found, stat.S_IROTH)
            _write_back(descriptor)
            like = manifests.entry("file", found.st_mode, found.st_size, found.st_mtime_ns)
            self._size += found.st_size - listed.st_size
            return self._batch.add(lambda count: os.read(descriptor, count), like)
        finally:
            os.close(descriptor)

    def _check_readable(self, found: os.stat_result, by_others: int) -> None:
        if self._owner not in (None, found.st_uid) and found.st_mode & by_others != by_others:
            raise PermissionError


def _write_back(descriptor: int) -> None:
    """A write through a mapping sets the change time only if its page has been handed to the disk since the last."""
    if _SYNC_FILE_RANGE:
        _SYNC_FILE_RANGE(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _WAIT_BEFORE_AND_WRITE)
    else:
        os.fsync(descriptor)


def _is_opaque(folder: int) -> bool:
    """It was removed and made anew."""
    if sys.platform == "linux":  # no other system has overlays
        with contextlib.suppress(OSError):
            return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def unpack(blobs: Blobs, manifest: Manifest, target: Path, read_only: bool = False) -> DigestCache:
    """`target` must not exist. Links are made last, so no path can lead through one.

    Files that will only ever be read are hard links to the store's, where those have the right mode and time.
    """
    seen: DigestCache = {}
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


def stat_object(blobs: Blobs, entry: ManifestEntry) -> os.stat_result:
    with contextlib.suppress(FileNotFoundError):
        if (found := os.stat(blobs.object(entry.content))).st_size == entry.size:
            return found
    raise damaged_store_error(blobs.object(entry.content))


def _link(blobs: Blobs, entry: ManifestEntry, path: str, top: int) -> bool:
    found = stat_object(blobs, entry)
    if (stat.S_IMODE(found.st_mode), found.st_mtime_ns) == (entry.mode, entry.modified):
        with contextlib.suppress(OSError):  # it has too many already, or the file system has none
            os.link(blobs.object(entry.content), path, dst_dir_fd=top)
            return True
    return False


def _copy(blobs: Blobs, entry: ManifestEntry, path: str, top: int) -> tuple[int, int]:
    stat_object(blobs, entry)
    with (
        open(blobs.object(entry.content), "rb") as original,
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=top), "wb") as file,
    ):
        copy_content(original, file, entry.size)
        os.fchmod(file.fileno(), entry.mode)
        os.utime(file.fileno(), ns=(entry.modified, entry.modified))
        return (found := os.fstat(file.fileno())).st_ino, found.st_ctime_ns
