"""A small binding to Linux's file change events. See inotify(7)."""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ACCESS = 0x1
NAME_CHANGES = 0x40 | 0x80 | 0x100 | 0x200
"""MOVED_FROM, MOVED_TO, CREATE and DELETE."""
ONE_SHOT = 0x80000000
IS_FOLDER = 0x40000000
OVERFLOW = 0x4000

_HEADER = struct.Struct("iIII")
# From statfs(2): ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs. On a network disk, other machines' changes cause no event.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630}
_libc = ctypes.CDLL(None)


class Event(NamedTuple):
    watch: int
    flags: int
    name: str


class Inotify:
    """An inotify event queue. If the system cannot provide one, `watch` always returns None."""

    def __init__(self) -> None:
        is_supported = hasattr(_libc, "inotify_init1")
        self.descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if is_supported else -1

    def watch(self, path: str, flags: int) -> int | None:
        """Start watching a file or folder. Return the watch's number, or None if it cannot be watched."""
        if self.descriptor < 0:
            return None
        number: int = _libc.inotify_add_watch(self.descriptor, os.fsencode(path), ctypes.c_uint32(flags))
        return number if number >= 0 else None

    def unwatch(self, number: int) -> None:
        _libc.inotify_rm_watch(self.descriptor, number)

    def events(self) -> Iterator[Event]:
        """Yield the events that have arrived, without waiting for more."""
        while data := self._read():
            position = 0
            while position < len(data):
                watch, flags, _, size = _HEADER.unpack_from(data, position)
                position += _HEADER.size + size
                yield Event(watch, flags, os.fsdecode(data[position - size : position].rstrip(b"\0")))

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return os.read(self.descriptor, 1 << 16)
        return b""

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def is_local(path: str) -> bool:
    """Return True if `path` is on a local file system, where inotify reports every change."""
    result = ctypes.create_string_buffer(4096)
    return (
        not _libc.statfs(os.fsencode(path), result) and ctypes.c_uint32.from_buffer(result).value in _LOCAL_FILE_SYSTEMS
    )


@functools.cache
def most_watches() -> int:
    """Return how many watches all of the user's programs may have together."""
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())
    return 0
