"""One poll of the host for the whole gateway.

Most of what boxes wait for is common to them: a disk's free space, a settings file, a hidden file. The poller takes
each such reading once per round, however many wait for it, and wakes only the waiters that a change concerns.
"""

import asyncio
import contextlib
import ctypes
import functools
import os
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple

from ..aio import wait_at_most

INTERVAL = 0.2
_SLOW_ROUND = 0.5
"""Seconds after which a round counts as hanging."""

# From inotify(7).
_EVENT = struct.Struct("iIII")
_MOVE_SELF = 0x800
_MASK_ADD = 0x20000000
_ENTRY_CHANGES = 0x40 | 0x80 | 0x100 | 0x200 | 0x400  # MOVED_FROM, MOVED_TO, CREATE, DELETE and DELETE_SELF
_ANY_WATCH = -1
"""Stands for an event that may concern any path. Linux uses the same number when it has dropped events."""
_NO_WATCH = -1
_READ_SIZE = 1 << 16
_LOCAL_FILESYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994}
"""ext4, XFS, Btrfs, ZFS and tmpfs, from statfs(2). inotify misses what other machines do to a network disk."""
_TRUSTED_FOR = 10.0
"""Seconds until all paths are checked again, since inotify does not report a mount over a folder."""

Reading = tuple[Callable[[str], Any], str]
"""A function and its argument. The function may block, and must not raise."""


class Watch(NamedTuple):
    """A reading, and the condition on its value that wakes a waiter."""

    reading: Reading
    triggered: Callable[[Any], bool]
    """Called with the reading's first value, and then with each changed value."""


class SharedPoller:
    """Takes the readings that are being waited for, in rounds. It is idle while nobody waits."""

    def __init__(self) -> None:
        self._waiters: dict[Reading, dict[object, tuple[Watch, asyncio.Event]]] = {}
        self._new_readings: set[Reading] = set()
        self._task: asyncio.Task[None] | None = None
        self._queue_lengths: Counter[str] = Counter()

    async def wait(
        self, watches: Iterable[Watch], woken: asyncio.Event | None = None, seconds: float | None = None
    ) -> None:
        """Wait until a watch is triggered, `woken` is set or `seconds` have passed. Then clear `woken`.

        This may also return without a cause, so the caller must check its own condition.
        """
        woken = woken or asyncio.Event()
        by_key = {object(): watch for watch in watches}
        for key, watch in by_key.items():
            self._waiters.setdefault(watch.reading, {})[key] = watch, woken
            self._new_readings.add(watch.reading)
        if by_key and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._poll())
        try:
            await wait_at_most(seconds, woken.wait())
        finally:
            woken.clear()
            for key, watch in by_key.items():
                del self._waiters[watch.reading][key]
                if not self._waiters[watch.reading]:
                    del self._waiters[watch.reading]

    @contextlib.contextmanager
    def stagger(self, queue: str, spacing: float) -> Iterator[float]:
        """Join a queue and yield how long to wait, so that about one of its members wakes every `spacing` seconds."""
        self._queue_lengths[queue] += 1
        try:
            yield spacing * self._queue_lengths[queue]
        finally:
            self._queue_lengths[queue] -= 1

    async def _poll(self) -> None:
        values: dict[Reading, object] = {}
        with contextlib.closing(PathWatcher()) as watcher:
            while self._waiters:
                await asyncio.sleep(INTERVAL)
                await self._run_round(values, watcher)

    async def _run_round(self, values: dict[Reading, object], watcher: "PathWatcher") -> None:
        new, self._new_readings = self._new_readings, set()
        work = asyncio.get_running_loop().run_in_executor(None, _update_values, set(self._waiters), values, watcher)
        await asyncio.wait([work], timeout=_SLOW_ROUND)
        while not work.done():
            # One hanging disk must not leave the other boxes unwatched, so every waiter checks for itself meanwhile.
            for waiters in self._waiters.values():
                for _, woken in waiters.values():
                    woken.set()
            await asyncio.wait([work], timeout=_SLOW_ROUND)
        for reading in (new | work.result()) & values.keys():
            for watch, woken in self._waiters.get(reading, {}).values():
                if watch.triggered(values[reading]):
                    woken.set()


POLLER = SharedPoller()


def file_stamp(path: str, follow: bool = True) -> tuple[int, int] | None:
    """Return a value that changes when the file is changed or replaced, or None if the file cannot be found."""
    try:
        info = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return info.st_ino, info.st_ctime_ns


def entry_stamp(path: str) -> tuple[int, int] | None:
    """Return a value that changes when another file takes this name.

    The poller takes this reading only when inotify reports a change of the folder. It may miss a write to the file.
    """
    return file_stamp(path, follow=False)


def _update_values(readings: set[Reading], values: dict[Reading, object], watcher: "PathWatcher") -> set[Reading]:
    """Bring `values` up to date, and return the readings whose value has changed."""
    for reading in values.keys() - readings:
        del values[reading]
    entry_paths = {path for read, path in readings if read is entry_stamp}
    due = [(read, path) for read, path in readings if read is not entry_stamp]
    due += [(entry_stamp, path) for path in watcher.changed(entry_paths)]
    current = {(read, path): read(path) for read, path in due}
    changed = {reading for reading, value in current.items() if values.get(reading) != value}
    values.update(current)
    return changed


class PathWatcher:
    """Uses inotify to tell which paths may have been created, removed or replaced. Its methods block.

    A path that cannot be watched counts as changed on every call.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._inotify = -1
        self._watches: dict[str, list[int]] = {}
        """For each path, the watch descriptors of its folder and then of the folders above it."""
        self._fully_watched: set[str] = set()
        self._trusted_until = 0.0

    def changed(self, paths: set[str]) -> set[str]:
        """Return the paths that may have changed since the last call. Read them after this call, not before."""
        events = self._read_events()
        previous = self._watches
        if _ANY_WATCH in events or time.monotonic() > self._trusted_until:
            self._trusted_until = time.monotonic() + _TRUSTED_FOR
            previous = {}
        elif not events and paths == previous.keys():
            return paths - self._fully_watched
        quiet = {path: watches for path, watches in previous.items() if path in paths and watches[0] not in events}
        add_watch = functools.cache(self._add_watch)
        current = quiet | {path: _watch_parents(add_watch, path) for path in paths - quiet.keys()}
        for unused in {*chain(*self._watches.values())} - {*chain(*current.values()), _NO_WATCH}:
            self._libc.inotify_rm_watch(self._inotify, unused)
        self._watches = current
        self._fully_watched = {path for path, watches in current.items() if _NO_WATCH not in watches}
        return paths - (self._fully_watched & quiet.keys())

    def close(self) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)

    def _add_watch(self, folder: str, events: int) -> int:
        if not hasattr(self._libc, "inotify_init1"):
            return _NO_WATCH
        if self._inotify < 0:
            self._inotify = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        name = os.fsencode(folder)
        if events and not self._is_local(name):
            return _NO_WATCH
        return int(self._libc.inotify_add_watch(self._inotify, name, events | _MOVE_SELF | _MASK_ADD))

    def _is_local(self, folder: bytes) -> bool:
        info = ctypes.create_string_buffer(256)
        return self._libc.statfs(folder, info) == 0 and ctypes.c_uint32.from_buffer(info).value in _LOCAL_FILESYSTEMS

    def _read_events(self) -> set[int]:
        """Return the watch descriptors that have events. A moved folder or a flood of events gives `_ANY_WATCH`."""
        try:
            data = os.read(self._inotify, _READ_SIZE)
        except OSError:
            return set()
        if len(data) > _READ_SIZE // 2:  # more may be waiting
            return {_ANY_WATCH}
        watches = set()
        offset = 0
        while offset < len(data):
            watch, mask, _, name_size = _EVENT.unpack_from(data, offset)
            watches.add(_ANY_WATCH if mask & _MOVE_SELF else watch)
            offset += _EVENT.size + name_size
        return watches


def _watch_parents(add_watch: Callable[[str, int], int], path: str) -> list[int]:
    """Watch the folders above a path from the top down, so that none can move unseen. Return the nearest first."""
    folders = PurePath(path).parents
    watches = [add_watch(str(folder), _ENTRY_CHANGES if folder == folders[0] else 0) for folder in reversed(folders)]
    return watches[::-1] or [_NO_WATCH]
