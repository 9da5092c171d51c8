"""Deciding which paths this user could change."""

import os
import stat
from collections.abc import Iterable

from ..policy.folders import within
from ..text import some_of

_MAX_LISTED = 4
_MAX_SYMLINKS = 40


def can_change(path: str, symlinks: int = 0) -> bool:
    """Return True if this user can write or create `path`, or replace any folder or symlink on the way to it."""
    if not os.path.isabs(path):
        return True  # it depends on the server's working folder
    folder = "/"
    steps = [step for step in path.split("/") if step]
    for index, step in enumerate(steps):
        current = os.path.normpath(os.path.join(folder, step))
        try:
            status = os.lstat(current)
        except OSError:
            return can_write(folder)
        if step not in (".", "..") and _can_replace(folder, current, status):
            return True
        if stat.S_ISLNK(status.st_mode):
            onward = os.path.join(folder, os.readlink(current), *steps[index + 1 :])
            return symlinks < _MAX_SYMLINKS and can_change(onward, symlinks + 1)
        folder = current
    return can_write(folder)


def can_write(path: str) -> bool:
    """Return True if this user can write `path`, or owns it and so could make it writable."""
    try:
        is_ours = os.stat(path).st_uid == os.getuid()
        return os.access(path, os.W_OK) or (is_ours and not os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def is_at_home(path: str, home: str) -> bool:
    return within(os.path.abspath(path), home) or within(os.path.realpath(path), os.path.realpath(home))


def listed(names: Iterable[str]) -> str:
    """Format the first few distinct names for a message."""
    return some_of(list(dict.fromkeys(names)), _MAX_LISTED)


def _can_replace(folder: str, path: str, status: os.stat_result) -> bool:
    if not can_write(folder) or os.path.ismount(path):
        return False
    parent = os.stat(folder)
    return not parent.st_mode & stat.S_ISVTX or os.getuid() in (0, parent.st_uid, status.st_uid)
