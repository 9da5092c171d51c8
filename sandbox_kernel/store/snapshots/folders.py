"""Save a folder into the content store, and unpack a manifest into a new folder.

A guest may be writing to the folder while it is saved. So no symlink is followed, and only regular files are opened.
"""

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
from ...hostfs.safe_dir import OPEN_FOLDER, SafeDir, copy_content, opened
from ...text import printable
from . import manifest as manifests
from .blobs import BlobBatch, Blobs, damaged_store_error
from .manifest import Manifest, ManifestEntry

DigestCache = dict[tuple[int, int], ManifestEntry]
"""The entries of files that have been read, by inode and change time. No guest can set that time."""

_TICK = 20_000_000
"""In nanoseconds. A file that changed this recently could change again and keep its change time."""
_SYNC_FILE_RANGE = getattr(ctypes.CDLL(None), "sync_file_range", None)
_WAIT_BEFORE_AND_WRITE = 3
_RACE_ERRORS = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)


class FolderCapture:
    """One reading of a folder into a batch. Files that are in `earlier` are not read again.

    Afterwards, `seen` is the cache for the next capture. `shown_as` is the folder's name in errors.
    """

    def __init__(self, batch: BlobBatch, earlier: DigestCache, skip: Callable[[str], bool], shown_as: str) -> None:
        self.seen: DigestCache = {}
        self._batch = batch
        self._earlier = earlier
        self._skip = skip
        self._shown_as = shown_as
        self._manifest: Manifest = {}
        self._hidden: set[str] | None = None
        """In an overlay, the paths at which the lower layer does not show."""
        self._owner: int | None = None
        """The folder's owner, when running as root. Root can read what the guest cannot, and must not save that."""
        self._size = 0
        self._began = time.time_ns()

    def folder(self, path: str, below: Manifest | None = None) -> Manifest:
        """Save the folder and return its manifest. With `below`, it is the upper layer of an overlay on that."""
        self._hidden = None if below is None else set()
        with SafeDir(path) as directory, directory.descriptor() as top:
            self._owner = os.fstat(top).st_uid if os.geteuid() == 0 else None
            self._walk(top, "")
        for lower_path, entry in (below or {}).items():
            assert self._hidden is not None
            if lower_path in self._hidden or lower_path.rpartition("/")[0] in self._hidden or self._skip(lower_path):
                self._hidden.add(lower_path)
            else:
                self._manifest.setdefault(lower_path, entry)
        if len(self._manifest) > manifests.MAX_ENTRIES or manifests.size_of(self._manifest) > manifests.MAX_SIZE:
            raise manifests.too_large(self._shown_as)
        return dict(sorted(self._manifest.items()))

    def _walk(self, folder: int, prefix: str) -> None:
        with os.scandir(folder) as items:
            for item in items:
                path = prefix + item.name
                if self._skip(path):
                    continue
                if len(self._manifest) >= manifests.MAX_ENTRIES or (len(path) > 150 and not manifests.fits(path)):
                    raise manifests.too_large(self._shown_as)
                try:
                    self._add_entry(folder, item.name, path, item.stat(follow_symlinks=False))
                except PermissionError:
                    message = printable(f"{self._shown_as}/{path} cannot be read, so it cannot be saved.")
                    raise SandboxError("permission_denied", message, "Run `chmod -R u+rX` on it.") from None
                except OSError as error:
                    if error.errno not in _RACE_ERRORS:
                        raise

    def _add_entry(self, folder: int, name: str, path: str, status: os.stat_result) -> None:
        if self._hidden is not None and not stat.S_ISDIR(status.st_mode):
            self._hidden.add(path)
        if stat.S_ISREG(status.st_mode):
            self._size += status.st_size
            if self._size > manifests.MAX_SIZE:
                raise manifests.too_large(self._shown_as)
            key = status.st_ino, status.st_ctime_ns
            self._manifest[path] = self._earlier.get(key) or self.seen.get(key) or self._read(folder, name, status)
            # A file system that keeps whole seconds has a longer tick.
            if status.st_ctime_ns < self._began - (_TICK if status.st_ctime_ns % 10**9 else 2 * 10**9):
                self.seen[key] = self._manifest[path]
        elif stat.S_ISLNK(status.st_mode):
            self._manifest[path] = manifests.entry(
                "link", 0o777, 0, status.st_mtime_ns, os.readlink(name, dir_fd=folder)
            )
        elif stat.S_ISDIR(status.st_mode):
            with opened(name, OPEN_FOLDER, folder) as inner:
                self._check_readable(os.fstat(inner), stat.S_IROTH | stat.S_IXOTH)
                self._manifest[path] = manifests.entry("folder", status.st_mode, 0, status.st_mtime_ns)
                if self._hidden is not None and _is_opaque(inner):
                    self._hidden.add(path)
                self._walk(inner, f"{path}/")

    def _read(self, folder: int, name: str, listed: os.stat_result) -> ManifestEntry:
        with opened(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, folder) as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "It is no longer a file")
            self._check_readable(status, stat.S_IROTH)
            _write_back(descriptor)
            like = manifests.entry("file", status.st_mode, status.st_size, status.st_mtime_ns)
            self._size += status.st_size - listed.st_size
            return self._batch.add(lambda count: os.read(descriptor, count), like)

    def _check_readable(self, status: os.stat_result, by_others: int) -> None:
        if self._owner not in (None, status.st_uid) and status.st_mode & by_others != by_others:
            raise PermissionError


def _write_back(descriptor: int) -> None:
    """Start writing a file's dirty pages to the disk, so that the next write through mmap moves its change time."""
    if _SYNC_FILE_RANGE:
        _SYNC_FILE_RANGE(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _WAIT_BEFORE_AND_WRITE)
    else:
        os.fsync(descriptor)


def _is_opaque(folder: int) -> bool:
    """Return True if an overlay's folder was removed and created again, so that it hides the lower one."""
    if sys.platform == "linux":  # no other system has overlays
        with contextlib.suppress(OSError):
            return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def unpack(blobs: Blobs, manifest: Manifest, target: Path, read_only: bool = False) -> DigestCache:
    """Create the folder `target` with a manifest's files. Symlinks are made last, so no path can lead through one.

    With `read_only`, a file is a hard link to the stored content if that has the right mode and time. Only one file is
    linked to each content, or `cp` and `tar` would take equal files for one. Return the cache for a later capture of
    the folder.
    """
    seen: DigestCache = {}
    linked: set[str] = set()
    target.mkdir(0o755)
    with opened(target, os.O_RDONLY | os.O_DIRECTORY) as top:
        room = shutil.disk_usage(target).free // 2
        for path, entry in manifest.items():
            if entry.kind == "folder":
                os.mkdir(path, dir_fd=top)
            elif entry.kind == "file":
                if read_only and entry.content not in linked and _hard_link(blobs, entry, path, top):
                    linked.add(entry.content)
                    continue
                room -= entry.size
                if room < 0:
                    raise OSError(errno.ENOSPC, "It would take more than half of the disk's free space")
                seen[_copy(blobs, entry, path, top)] = entry
        for path, entry in reversed(manifest.items()):
            if entry.kind == "link":
                os.symlink(entry.content, path, dir_fd=top)
            elif entry.kind == "folder":
                os.chmod(path, entry.mode, dir_fd=top)
            if entry.kind != "file":
                os.utime(path, ns=(entry.modified, entry.modified), dir_fd=top, follow_symlinks=False)
    return seen


def stat_object(blobs: Blobs, entry: ManifestEntry) -> os.stat_result:
    """Return the status of an entry's stored content. Raise SandboxError if it is missing or has the wrong size."""
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(blobs.object(entry.content))
        if status.st_size == entry.size:
            return status
    raise damaged_store_error(blobs.object(entry.content))


def _hard_link(blobs: Blobs, entry: ManifestEntry, path: str, top: int) -> bool:
    status = stat_object(blobs, entry)
    if (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (entry.mode, entry.modified):
        with contextlib.suppress(OSError):  # the file has too many hard links, or the file system supports none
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
        status = os.fstat(file.fileno())
        return status.st_ino, status.st_ctime_ns
