"""Moving and removing. What a mount would stop halfway is refused first. Stacks are small, so nothing recurses."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import Any

from ..wire.names import spell, unspell
from .file_paths import about, beside, holds, make_way, mounts, quietly, require_file, require_writable
from .stream import Channel


def remove(channel: Channel, path: bytes, request: dict[str, Any]) -> None:
    path = _itself(path)
    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    if is_folder and request["recursive"]:
        _require_free(path)
        _remove_all(path)
    else:
        os.rmdir(path) if is_folder else os.unlink(path)


def move(channel: Channel, path: bytes, request: dict[str, Any]) -> dict[str, Any]:
    source, target = _itself(path), unspell(request["target"])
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
    return {"path": spell(target)}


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
