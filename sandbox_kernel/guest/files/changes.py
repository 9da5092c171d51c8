"""Making files, folders and links, each whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import Any

from ...wire import records
from ...wire.filenames import escape_filename, unescape_filename
from ..agent.stream import Channel
from .paths import about, beside, holds, make_way, mounts, quietly, require_file, require_writable


def remove(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    path = _itself(path)
    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    if is_folder and request["recursive"]:
        _require_free(path)
        _remove_all(path)
    else:
        os.rmdir(path) if is_folder else os.unlink(path)


def move(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    source, target = _itself(path), unescape_filename(request["target"])
    os.lstat(source)
    _require_free(source)
    if target.endswith(b"/") or os.path.isdir(target):
        target = os.path.join(target, os.path.basename(source))
    with about(target), contextlib.ExitStack() as undo:
        real = _itself(target)
        if holds(source, real):
            raise OSError(errno.EALREADY, "")
        if os.path.lexists(real) and not request["overwrite"]:
            raise OSError(errno.EEXIST, "")
        make_way(os.path.dirname(real), undo)
        try:
            os.rename(source, real)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            undo.callback(quietly, _remove_all, temporary := beside(real))
            _copy_all(source, temporary)
            os.rename(temporary, real)
            with about(path):
                _remove_all(source)
        undo.pop_all()
    return {"path": escape_filename(target)}


def _itself(path: bytes) -> bytes:
    """With no link in it, unless it is one. A slash after a link's name does not lead through it."""
    folder, name = os.path.split(path.rstrip(b"/"))
    if name in (b"", b".", b".."):
        raise OSError(errno.EDOM, "")
    return os.path.join(os.path.realpath(folder), name)


def _require_free(path: bytes) -> None:
    if any(holds(path, place) for place, _ in mounts()):
        raise OSError(errno.EBUSY, "")
    require_writable(os.path.dirname(path))


def _everything(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """A folder is listed only after it has been yielded."""
    pending = [top]
    while pending:
        path = pending.pop()
        found = os.lstat(path)
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            pending += [os.path.join(path, name) for name in os.listdir(path)]


def _remove_all(top: bytes) -> None:
    folders = []
    for path, found in _everything(top):
        with about(path):
            if not stat.S_ISDIR(found.st_mode):
                os.unlink(path)
                continue
            folders.append(path)
            if found.st_mode & 0o700 != 0o700:  # as Go's cache is
                os.chmod(path, found.st_mode | 0o700)
    for path in reversed(folders):
        os.rmdir(path)


def _copy_all(source: bytes, target: bytes) -> None:
    import shutil

    folders = []
    for path, found in _everything(source):
        copy = target + path[len(source) :]
        if stat.S_ISDIR(found.st_mode):
            os.mkdir(copy)
            folders.append((path, copy))
            continue
        with about(path):
            if not stat.S_ISLNK(found.st_mode):
                require_file(found)
        shutil.copy2(os.fsdecode(path), os.fsdecode(copy), follow_symlinks=False)
    for path, copy in reversed(folders):
        shutil.copystat(path, copy)


class _Draft:
    """`exact` is for copies: it replaces a link rather than what that leads to, and a read-only file too."""

    def __init__(self, wanted: dict[str, Any], undo: contextlib.ExitStack) -> None:
        self.path = unescape_filename(wanted["path"])
        self._mode, self._modified, self._undo = wanted["mode"], wanted["modified"], undo
        with about(self.path):
            if os.path.basename(self.path) in (b"", b".", b".."):
                raise OSError(errno.EISDIR, "")
            self._real = self.path if wanted["exact"] else os.path.realpath(self.path)
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(self._real, follow_symlinks=not wanted["exact"])
                if not stat.S_ISLNK(found.st_mode):
                    require_file(found)
                if not wanted["exact"]:
                    require_writable(self._real)
                    self._mode = found.st_mode if self._mode is None else self._mode
            make_way(os.path.dirname(self._real), undo)
            require_writable(os.path.dirname(self._real))
        self._temporary = beside(self._real)
        undo.callback(quietly, os.unlink, self._temporary)

    def fill(self, channel: Channel) -> None:
        """Where it can, the file has no name until it is whole, so that not even a killed box leaves it behind."""
        try:
            os.stat("/proc/self/fd")
            descriptor, is_named = os.open(os.path.dirname(self._real), os.O_WRONLY | os.O_TMPFILE, 0o666), False
        except OSError:
            descriptor, is_named = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), True
        with open(descriptor, "wb") as file:
            if self._mode is not None:
                os.fchmod(descriptor, self._mode & 0o777)
            while data := channel.read_record()[1]:
                file.write(data)
            file.flush()
            if self._modified is not None:
                os.utime(descriptor, ns=(self._modified, self._modified))
            if not is_named:  # only with a descriptor does Python use linkat, which can follow that link
                os.link(f"/proc/self/fd/{descriptor}", self._temporary, src_dir_fd=descriptor)

    def place(self, backups: contextlib.ExitStack | None) -> None:
        was_there, backup = os.path.lexists(self._real), beside(self._real)
        if backups and was_there:
            backups.callback(quietly, os.unlink, backup)
            with contextlib.suppress(OSError):  # a disk with no hard links
                os.link(self._real, backup, follow_symlinks=False)
        os.replace(self._temporary, self._real)
        if was_there:
            self._undo.callback(quietly, os.replace, backup, self._real)
        else:
            self._undo.callback(quietly, os.unlink, self._real)


def write(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    with contextlib.ExitStack() as backups, contextlib.ExitStack() as undo:
        drafts = [_Draft(wanted, undo) for wanted in request["files"]]
        channel.write(records.json_record({}))
        for draft in drafts:
            with about(draft.path):
                draft.fill(channel)
        for draft in drafts:
            with about(draft.path):
                draft.place(None if draft is drafts[-1] else backups)
        undo.pop_all()


def make_folder(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    """With `exact`, a link in its place is replaced."""
    if request["exact"] and os.path.islink(path):
        os.unlink(path)
    with contextlib.ExitStack() as undo:
        make_way(path, undo)
        if not os.path.isdir(path):
            raise OSError(errno.EEXIST, "")
        undo.pop_all()
    # It may be another's, or read-only, and is there all the same.
    with contextlib.suppress(OSError):
        if request["mode"] is not None:
            os.chmod(path, request["mode"] & 0o777 | 0o700)
        if request["modified"] is not None:
            os.utime(path, ns=(request["modified"], request["modified"]))


def make_link(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    with contextlib.ExitStack() as undo:
        make_way(os.path.dirname(path), undo)
        os.symlink(unescape_filename(request["target"]), temporary := beside(path))
        undo.callback(quietly, os.unlink, temporary)
        os.replace(temporary, path)
        undo.pop_all()
