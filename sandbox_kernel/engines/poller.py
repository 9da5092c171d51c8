"""Waiting for something on the host to change, with one poll for the whole gateway.

Most of what boxes wait for they have in common: a disk's free space, a settings file, a hidden file. Each such reading
is taken once in a round, however many wait for it, and nobody is woken for one that has not changed.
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

_EVENT = struct.Struct("iIII")
_ANY = -1
"""Also what Linux says when it has dropped events."""
# From inotify(7). The last has MOVED_FROM, MOVED_TO, CREATE, DELETE and DELETE_SELF.
_MOVE_SELF, _MASK_ADD, _CHANGES = 0x800, 0x20000000, 0x40 | 0x80 | 0x100 | 0x200 | 0x400
# From statfs(2): ext4, XFS, Btrfs, ZFS and tmpfs. What another machine does to a network disk is never told.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994}
_TRUSTED_FOR = 10.0
"""Nothing is told when a folder is mounted over."""


class PathWatcher:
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


INTERVAL = 0.2
_PATIENCE = 0.5

Reading = tuple[Callable[[str], Any], str]
"""A function that may block and raises nothing, and its argument."""


class Watch(NamedTuple):
    reading: Reading
    triggered: Callable[[Any], bool]
    """Given the reading's first value, and each new one."""


class SharedPoller:
    def __init__(self) -> None:
        self._waiting: dict[Reading, dict[object, tuple[Watch, asyncio.Event]]] = {}
        self._newly_wanted: set[Reading] = set()
        self._rounds: asyncio.Task[None] | None = None
        self._queues: Counter[str] = Counter()

    async def wait(
        self, alarms: Iterable[Watch], woken: asyncio.Event | None = None, seconds: float | None = None
    ) -> None:
        """Until an alarm rings, `woken` is set or the time is up. It may return with no cause: look for yourself."""
        woken, own = woken or asyncio.Event(), {object(): alarm for alarm in alarms}
        for key, alarm in own.items():
            self._waiting.setdefault(alarm.reading, {})[key] = alarm, woken
            self._newly_wanted.add(alarm.reading)
        if own and (self._rounds is None or self._rounds.done()):
            self._rounds = asyncio.create_task(self._go_round())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await woken.wait()
        finally:
            woken.clear()
            for key, alarm in own.items():
                del self._waiting[alarm.reading][key]
                if not self._waiting[alarm.reading]:
                    del self._waiting[alarm.reading]

    @contextlib.contextmanager
    def stagger(self, queue: str, spacing: float) -> Iterator[float]:
        """How long to wait, so that of all who wait in this queue one has a turn each `spacing` seconds."""
        self._queues[queue] += 1
        try:
            yield spacing * self._queues[queue]
        finally:
            self._queues[queue] -= 1

    async def _go_round(self) -> None:
        with contextlib.closing(PathWatcher()) as entries:
            await self._read_while_wanted(entries)

    async def _read_while_wanted(self, entries: PathWatcher) -> None:
        values: dict[Reading, object] = {}
        while self._waiting:
            await asyncio.sleep(INTERVAL)
            new, self._newly_wanted = self._newly_wanted, set()
            work = asyncio.get_running_loop().run_in_executor(None, _read, set(self._waiting), values, entries)
            # One disk that hangs must not leave the other boxes unwatched. Each looks for itself meanwhile.
            while not (await asyncio.wait([work], timeout=_PATIENCE))[0]:
                for waiters in self._waiting.values():
                    for _, woken in waiters.values():
                        woken.set()
            for reading in (new | work.result()) & values.keys():
                for alarm, woken in self._waiting.get(reading, {}).values():
                    if alarm.triggered(values[reading]):
                        woken.set()


POLLER = SharedPoller()


def file_stamp(path: str, follow: bool = True) -> tuple[int, int] | None:
    """It changes when the file does, or another takes its place."""
    try:
        found = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def entry_stamp(path: str) -> tuple[int, int] | None:
    """As a reading, it changes when another file takes that name, and perhaps not when this one is written."""
    return file_stamp(path, follow=False)


def _read(readings: set[Reading], values: dict[Reading, object], entries: PathWatcher) -> set[Reading]:
    """Brings the values up to date, and returns those that have changed."""
    if len(values) != len(readings) or not readings.issuperset(values):
        for reading in values.keys() - readings:
            del values[reading]
    due = [reading for reading in readings if reading[0] is not entry_stamp]
    due += [(entry_stamp, path) for path in entries.changed({path for read, path in readings if read is entry_stamp})]
    now = {reading: reading[0](reading[1]) for reading in due}
    changed = {reading for reading, value in now.items() if values.get(reading) != value}
    values.update(now)
    return changed
