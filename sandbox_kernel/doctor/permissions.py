"""Which paths this user could change, and naming them."""

import os
import stat
from collections.abc import Iterable

from ..policy.folders import within
from ..text import some_of

_SHOWN = 4
_MOST_LINKS = 40


def can_change(path: str, links: int = 0) -> bool:
    """By writing it, by creating it, or by putting something else in the place of any step on the way to it."""
    if not os.path.isabs(path):
        return True  # it is looked up wherever the server happens to be
    folder, steps = "/", [step for step in path.split("/") if step]
    for index, step in enumerate(steps):
        here = os.path.normpath(os.path.join(folder, step))
        try:
            found = os.lstat(here)
        except OSError:
            return can_write(folder)
        if step not in (".", "..") and _can_replace(folder, here, found):
            return True
        if stat.S_ISLNK(found.st_mode):
            onward = os.path.join(folder, os.readlink(here), *steps[index + 1 :])
            return links < _MOST_LINKS and can_change(onward, links + 1)
        folder = here
    return can_write(folder)


def can_write(path: str) -> bool:
    """Its owner may give themselves that right."""
    try:
        is_ours = os.stat(path).st_uid == os.getuid()
        return os.access(path, os.W_OK) or (is_ours and not os.statvfs(path).f_flag & os.ST_RDONLY)
    except OSError:
        return False


def is_at_home(path: str, home: str) -> bool:
    return within(os.path.abspath(path), home) or within(os.path.realpath(path), os.path.realpath(home))


def listed(names: Iterable[str]) -> str:
    return some_of(list(dict.fromkeys(names)), _SHOWN)


def _can_replace(folder: str, path: str, found: os.stat_result) -> bool:
    if not can_write(folder) or os.path.ismount(path):
        return False
    parent = os.stat(folder)
    return not parent.st_mode & stat.S_ISVTX or os.getuid() in (0, parent.st_uid, found.st_uid)
