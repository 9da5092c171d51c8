"""The file service's actions that change something, and the checks on paths that the file services share.

A write happens completely or not at all. A move or removal that a mount would stop halfway is refused before it begins.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any

from ...wire import records
from ...wire.filenames import escape_filename, unescape_filename
from ..agent.stream import Channel
from .walk import walk


class _PendingFile:
    """One file of a write. It is checked first, then received under a temporary name, then committed.

    With the request's `exact`, which copies use, it replaces a symlink instead of the symlink's target, and it
    replaces a read-only file too.
    """

    def __init__(self, request: dict[str, Any], undo: contextlib.ExitStack) -> None:
        self.path = unescape_filename(request["path"])
        self._mode = request["mode"]
        self._modified = request["modified"]
        self._undo = undo
        is_exact = request["exact"]
        with errors_name(self.path):
            if os.path.basename(self.path) in (b"", b".", b".."):
                raise OSError(errno.EISDIR, "")
            self._real_path = self.path if is_exact else os.path.realpath(self.path)
            with contextlib.suppress(FileNotFoundError):
                existing = os.stat(self._real_path, follow_symlinks=not is_exact)
                if not stat.S_ISLNK(existing.st_mode):
                    require_regular_file(existing)
                if not is_exact:
                    require_writable(self._real_path)
                    if self._mode is None:
                        self._mode = existing.st_mode
            make_folders(os.path.dirname(self._real_path), undo)
            require_writable(os.path.dirname(self._real_path))
        self._temporary = temporary_sibling(self._real_path)
        undo.callback(ignoring_errors, os.unlink, self._temporary)

    def receive(self, channel: Channel) -> None:
        """Read the content from the channel into the temporary file.

        Where O_TMPFILE works, the file has no name until it is complete, so even a killed box leaves nothing behind.
        """
        try:
            os.stat("/proc/self/fd")
            descriptor = os.open(os.path.dirname(self._real_path), os.O_WRONLY | os.O_TMPFILE, 0o666)
            has_name = False
        except OSError:
            descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            has_name = True
        with open(descriptor, "wb") as file:
            if self._mode is not None:
                os.fchmod(descriptor, self._mode & 0o777)
            while data := channel.read_record()[1]:
                file.write(data)
            file.flush()
            if self._modified is not None:
                os.utime(descriptor, ns=(self._modified, self._modified))
            if not has_name:
                # `src_dir_fd` makes Python use linkat, which can follow the symlink in /proc.
                os.link(f"/proc/self/fd/{descriptor}", self._temporary, src_dir_fd=descriptor)

    def commit(self, backups: contextlib.ExitStack | None) -> None:
        """Give the file its real name. With `backups`, keep the replaced file until that stack closes, for an undo."""
        existed = os.path.lexists(self._real_path)
        backup = temporary_sibling(self._real_path)
        if backups and existed:
            backups.callback(ignoring_errors, os.unlink, backup)
            with contextlib.suppress(OSError):  # the file system may have no hard links
                os.link(self._real_path, backup, follow_symlinks=False)
        os.replace(self._temporary, self._real_path)
        if existed:
            self._undo.callback(ignoring_errors, os.replace, backup, self._real_path)
        else:
            self._undo.callback(ignoring_errors, os.unlink, self._real_path)


def write(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    """Write all of the request's files, or none."""
    with contextlib.ExitStack() as backups, contextlib.ExitStack() as undo:
        files = [_PendingFile(described, undo) for described in request["files"]]
        channel.write_json({})
        for file in files:
            with errors_name(file.path):
                file.receive(channel)
        for file in files:
            with errors_name(file.path):
                file.commit(None if file is files[-1] else backups)  # nothing can fail after the last one
        undo.pop_all()


def make_folder(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    """Create a folder and its parents, unless it exists. With `exact`, replace a symlink that has its name."""
    if request["exact"] and os.path.islink(path):
        os.unlink(path)
    with contextlib.ExitStack() as undo:
        make_folders(path, undo)
        if not os.path.isdir(path):
            raise OSError(errno.EEXIST, "")
        undo.pop_all()
    # The folder may be read-only or another user's. It exists, so the request has still succeeded.
    with contextlib.suppress(OSError):
        if request["mode"] is not None:
            os.chmod(path, request["mode"] & 0o777 | 0o700)
        if request["modified"] is not None:
            os.utime(path, ns=(request["modified"], request["modified"]))


def make_symlink(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    with contextlib.ExitStack() as undo:
        make_folders(os.path.dirname(path), undo)
        temporary = temporary_sibling(path)
        os.symlink(unescape_filename(request["target"]), temporary)
        undo.callback(ignoring_errors, os.unlink, temporary)
        os.replace(temporary, path)
        undo.pop_all()


def remove(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    path = _resolve_parent(path)
    if not _is_folder(path):
        os.unlink(path)
    elif request["recursive"]:
        _require_removable(path)
        _remove_tree(path)
    else:
        os.rmdir(path)


def move(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    """Move a file or folder as `mv` does, and reply with its new path. Across file systems, copy and then remove."""
    source = _resolve_parent(path)
    target = unescape_filename(request["target"])
    os.lstat(source)  # a missing source gets its own error
    _require_removable(source)
    if target.endswith(b"/") or os.path.isdir(target):
        target = os.path.join(target, os.path.basename(source))
    with errors_name(target), contextlib.ExitStack() as undo:
        real_target = _resolve_parent(target)
        if is_within(real_target, source):
            raise OSError(errno.EALREADY, "")
        if os.path.lexists(real_target) and not request["overwrite"]:
            raise OSError(errno.EEXIST, "")
        make_folders(os.path.dirname(real_target), undo)
        try:
            os.rename(source, real_target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            temporary = temporary_sibling(real_target)
            undo.callback(ignoring_errors, _remove_tree, temporary)
            _copy_tree(source, temporary)
            os.rename(temporary, real_target)
            with errors_name(path):
                _remove_tree(source)
        undo.pop_all()
    return {"path": escape_filename(target)}


def _resolve_parent(path: bytes) -> bytes:
    """Resolve the symlinks in `path`, except its last name. A slash after that name does not follow it either."""
    folder, name = os.path.split(path.rstrip(b"/"))
    if name in (b"", b".", b".."):
        raise OSError(errno.EDOM, "")
    return os.path.join(os.path.realpath(folder), name)


def _is_folder(path: bytes) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _require_removable(path: bytes) -> None:
    """Raise OSError if there is a mount at or below `path`, or if its folder is not writable."""
    if any(is_within(point, path) for point, _ in mounts()):
        raise OSError(errno.EBUSY, "")
    require_writable(os.path.dirname(path))


def _top_and_below(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield the path and the status of `top`, which may be a file, and then of everything below it."""
    status = os.lstat(top)
    yield top, status
    if stat.S_ISDIR(status.st_mode):
        for entry in walk(top, with_stat=True):
            yield entry.path, entry.stat(follow_symlinks=False)


def _remove_tree(top: bytes) -> None:
    folders = []
    for path, status in _top_and_below(top):
        with errors_name(path):
            if not stat.S_ISDIR(status.st_mode):
                os.unlink(path)
                continue
            folders.append(path)
            if status.st_mode & 0o700 != 0o700:  # Go's module cache has read-only folders
                os.chmod(path, status.st_mode | 0o700)
    for path in reversed(folders):
        os.rmdir(path)


def _copy_tree(source: bytes, target: bytes) -> None:
    import shutil  # slow to import, and rarely needed

    folders = []
    for path, status in _top_and_below(source):
        copy = target + path[len(source) :]
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
            folders.append((path, copy))
            continue
        if not stat.S_ISLNK(status.st_mode):
            with errors_name(path):
                require_regular_file(status)
        shutil.copy2(os.fsdecode(path), os.fsdecode(copy), follow_symlinks=False)
    for path, copy in reversed(folders):
        shutil.copystat(path, copy)


class _NamedError(OSError):
    """An error whose `filename` is already the path that the client knows."""


@contextlib.contextmanager
def errors_name(path: bytes) -> Iterator[None]:
    """Make `path` the filename of an OSError in the block. When blocks are nested, the innermost one wins."""
    try:
        yield
    except _NamedError:
        raise
    except OSError as error:
        raise _NamedError(error.errno, error.strerror, path) from None


def require_regular_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO, "")


def require_writable(path: bytes) -> None:
    """Raise EROFS or EACCES unless `path` is writable. The mount table tells which: gVisor's statvfs does not."""
    if os.access(path, os.W_OK):
        return
    os.stat(path)  # a missing path gets its own error
    real_path = os.path.realpath(path)
    enclosing = {point: is_read_only for point, is_read_only in mounts() if is_within(real_path, point)}
    is_read_only = bool(enclosing) and enclosing[max(enclosing, key=len)]
    raise OSError(errno.EROFS if is_read_only else errno.EACCES, "")


def mounts() -> list[tuple[bytes, bool]]:
    """Return each mount point, and whether it is read-only."""
    result = []
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            fields = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
            result.append((point, b"ro" in fields[5].split(b",")))
    return result


def is_within(path: bytes, folder: bytes) -> bool:
    """Return True if `path` is `folder` or lies below it."""
    return (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def temporary_sibling(path: bytes) -> bytes:
    """Return a new temporary name in the same folder as `path`."""
    return os.path.join(os.path.dirname(path), records.draft_name().encode())


def make_folders(folder: bytes, undo: contextlib.ExitStack) -> None:
    """Create `folder` and its missing parents. Register the removal of each new one on `undo`."""
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            undo.callback(ignoring_errors, os.rmdir, folder)


def ignoring_errors(action: Callable[..., object], *paths: bytes) -> None:
    with contextlib.suppress(OSError):
        action(*paths)
