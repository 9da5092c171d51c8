"""When a file was made. Python tells that on macOS, but not on Linux."""

import contextlib
import ctypes
import functools
import os
import struct
import unicodedata
from typing import Any


def name_on_disk(folder: int | str, name: str) -> str:
    """The entry that `name` leads to in a folder, as that lists it, or "" if there is no telling."""
    if name.isascii() and (name.swapcase() == name or not _exists(folder, name.swapcase())):
        return name
    with contextlib.suppress(OSError):
        if _exists(folder, name) and name not in (listed := os.listdir(folder)):
            return next((entry for entry in listed if _folded(entry) == _folded(name)), "")
    return name


def path_on_disk(path: str) -> str:
    """An absolute path with no link in it."""
    done = "/"
    for name in filter(None, path.split("/")):
        done = os.path.join(done, name_on_disk(done, name) or name)
    return done


def _exists(folder: int | str, name: str) -> bool:
    try:
        os.lstat(name, dir_fd=folder) if isinstance(folder, int) else os.lstat(os.path.join(folder, name))
    except OSError:
        return False
    return True


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("I76xqI164x")


@functools.cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None)


def birth_time(folder: int | None, name: str) -> float | None:
    """Of the entry itself, even if it is a link. None where the file system does not keep it."""
    if _statx() is None:
        return getattr(os.lstat(name, dir_fd=folder), "st_birthtime", None)
    found = ctypes.create_string_buffer(_STATX.size)
    if (
        _statx()(_AT_FDCWD if folder is None else folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, found)
        != 0
    ):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(found.raw)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME and seconds else None
