"""Knowing, without looking, that no other file has taken a path's place. Linux tells of that for a local disk."""

import contextlib
import ctypes
import functools
import os
import struct
import time
from collections.abc import Callable
from itertools import chain
from pathlib import PurePath

_EVENT = struct.Struct("iIII")
_ANY = -1
"""Also what Linux says when it has dropped events."""
# From inotify(7). The last has MOVED_FROM, MOVED_TO, CREATE, DELETE and DELETE_SELF.
_MOVE_SELF, _MASK_ADD, _CHANGES = 0x800, 0x20000000, 0x40 | 0x80 | 0x100 | 0x200 | 0x400
# From statfs(2): ext4, XFS, Btrfs, ZFS and tmpfs. What another machine does to a network disk is never told.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994}
_TRUSTED_FOR = 10.0
"""Nothing is told when a folder is mounted over."""


class Entries:
    """Its methods block. Whatever it cannot watch counts as changed, each time."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._notices = -1
        self._watches: dict[str, list[int]] = {}
        """Of each path's folder, and then of those above it. -1 is one that could not be had."""
        self._calm: set[str] = set()
        self._until = 0.0

    def changed(self, paths: set[str]) -> set[str]:
        """Those that may have, since the last call. Look at them after it."""
        told, before = self._told(), self._watches
        if _ANY in told or time.monotonic() > self._until:
            self._calm, self._until = set(), time.monotonic() + _TRUSTED_FOR
            before = {}
        elif not told and paths == before.keys():
            return paths - self._calm
        known = {path: own for path, own in before.items() if path in paths and own[0] not in told}
        watch = functools.cache(self._watch)
        watches = known | {path: _watch_all(watch, path) for path in paths - known.keys()}
        for unused in {*chain(*self._watches.values())} - {*chain(*watches.values()), -1}:
            self._libc.inotify_rm_watch(self._notices, unused)
        self._watches, self._calm = watches, {path for path, own in watches.items() if -1 not in own}
        return paths - (self._calm & known.keys())

    def close(self) -> None:
        if self._notices >= 0:
            os.close(self._notices)

    def _watch(self, folder: str, changes: int) -> int:
        if not hasattr(self._libc, "inotify_init1"):
            return -1
        if self._notices < 0:
            self._notices = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        name, about = os.fsencode(folder), ctypes.create_string_buffer(256)
        if changes and (self._libc.statfs(name, about) or ctypes.c_uint32.from_buffer(about).value not in _LOCAL):
            return -1
        return int(self._libc.inotify_add_watch(self._notices, name, changes | _MOVE_SELF | _MASK_ADD))

    def _told(self) -> set[int]:
        """A folder that was moved, or more than one read's worth, may be about any path."""
        told, data, at = set[int](), b"", 0
        with contextlib.suppress(OSError):
            data = os.read(self._notices, 1 << 16)
        while at < len(data):
            watch, what, _, size = _EVENT.unpack_from(data, at)
            told.add(_ANY if what & _MOVE_SELF or len(data) > 1 << 15 else watch)
            at += _EVENT.size + size
        return told


def _watch_all(watch: Callable[[str, int], int], path: str) -> list[int]:
    """From the top down, so that none is moved unseen meanwhile."""
    folders = PurePath(path).parents
    return [watch(str(folder), _CHANGES * (folder == folders[0])) for folder in reversed(folders)][::-1] or [-1]
