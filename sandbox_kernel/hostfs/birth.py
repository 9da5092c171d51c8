"""When a file was made. Python tells that on macOS, but not on Linux."""

import ctypes
import functools
import os
import struct
from typing import Any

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
