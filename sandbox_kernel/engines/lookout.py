"""Waiting for something on the host to change, with one poll for the whole gateway.

Most of what boxes wait for they have in common: a disk's free space, a settings file, a hidden file. Each such reading
is taken once in a round, however many wait for it, and nobody is woken for one that has not changed.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .entries import Entries

INTERVAL = 0.2
_PATIENCE = 0.5

Reading = tuple[Callable[[str], Any], str]
"""A function that may block and raises nothing, and its argument."""


class Alarm(NamedTuple):
    reading: Reading
    rings: Callable[[Any], bool]
    """Given the reading's first value, and each new one."""


class Lookout:
    def __init__(self) -> None:
        self._waiting: dict[Reading, dict[object, tuple[Alarm, asyncio.Event]]] = {}
        self._newly_wanted: set[Reading] = set()
        self._rounds: asyncio.Task[None] | None = None
        self._queues: Counter[str] = Counter()

    async def wait(
        self, alarms: Iterable[Alarm], woken: asyncio.Event | None = None, seconds: float | None = None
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
    def taking_turns(self, queue: str, spacing: float) -> Iterator[float]:
        """How long to wait, so that of all who wait in this queue one has a turn each `spacing` seconds."""
        self._queues[queue] += 1
        try:
            yield spacing * self._queues[queue]
        finally:
            self._queues[queue] -= 1

    async def _go_round(self) -> None:
        with contextlib.closing(Entries()) as entries:
            await self._read_while_wanted(entries)

    async def _read_while_wanted(self, entries: Entries) -> None:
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
                    if alarm.rings(values[reading]):
                        woken.set()


LOOKOUT = Lookout()


def stamp(path: str, follow: bool = True) -> tuple[int, int] | None:
    """It changes when the file does, or another takes its place."""
    try:
        found = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def entry(path: str) -> tuple[int, int] | None:
    """As a reading, it changes when another file takes that name, and perhaps not when this one is written."""
    return stamp(path, follow=False)


def _read(readings: set[Reading], values: dict[Reading, object], entries: Entries) -> set[Reading]:
    """Brings the values up to date, and returns those that have changed."""
    if len(values) != len(readings) or not readings.issuperset(values):
        for reading in values.keys() - readings:
            del values[reading]
    due = [reading for reading in readings if reading[0] is not entry]
    due += [(entry, path) for path in entries.changed({path for read, path in readings if read is entry})]
    now = {reading: reading[0](reading[1]) for reading in due}
    changed = {reading for reading, value in now.items() if values.get(reading) != value}
    values.update(now)
    return changed
