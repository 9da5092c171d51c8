"""Facts about a file that Python's `os` does not give: when it was created, and how its name is spelled on disk.

The spelling matters on a disk that ignores letter case and Unicode normalization, as on macOS and Windows. All rules
about paths compare text, so `VENV/x` would otherwise get past a rule about `venv`.
"""

import contextlib
import ctypes
import functools
import os
import struct
import unicodedata
from typing import Any

# From statx(2).
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX = struct.Struct("I76xqI164x")


def birth_time(folder: int | None, name: str) -> float | None:
    """Return when an entry was created, without following a symlink. Return None if the file system does not know."""
    statx = _libc_statx()
    if statx is None:
        return getattr(os.lstat(name, dir_fd=folder), "st_birthtime", None)
    buffer = ctypes.create_string_buffer(_STATX.size)
    if statx(_AT_FDCWD if folder is None else folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME and seconds else None


def name_on_disk(folder: int | str, name: str) -> str:
    """Return `name` as the folder's listing spells it, or "" if it exists but no listed name matches it."""
    if name.isascii() and (name.swapcase() == name or not _exists(folder, name.swapcase())):
        return name
    with contextlib.suppress(OSError):
        if _exists(folder, name):
            listed = os.listdir(folder)
            if name not in listed:
                return next((entry for entry in listed if _fold(entry) == _fold(name)), "")
    return name


def path_on_disk(path: str) -> str:
    """Return `path` with each name spelled as on disk. It must be absolute and contain no symlink."""
    result = "/"
    for name in filter(None, path.split("/")):
        result = os.path.join(result, name_on_disk(result, name) or name)
    return result


@functools.cache
def _libc_statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None)


def _exists(folder: int | str, name: str) -> bool:
    try:
        if isinstance(folder, int):
            os.lstat(name, dir_fd=folder)
        else:
            os.lstat(os.path.join(folder, name))
    except OSError:
        return False
    return True


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
