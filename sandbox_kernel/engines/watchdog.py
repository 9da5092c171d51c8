"""A best-effort memory limit, for a box that has no control group. It runs on the host, out of the guest's reach."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence

from . import linux
from .lookout import INTERVAL, LOOKOUT, Alarm
from .threads import to_completion

_MACHINE = "/proc/meminfo"


class Watchdog:
    """Kills the box's largest process whenever all of them, with the files held in memory, exceed the limit."""

    def __init__(self, first_pid: int, limit: int, memory_folders: Sequence[str]) -> None:
        """Make it before any guest code runs: the box's own /proc is opened now, and kept."""
        self.kills = 0
        self._limit = limit
        self._proc, *self._folders = (
            os.open(f"/proc/{first_pid}/root{path}", os.O_RDONLY | os.O_DIRECTORY)
            for path in ("/proc", *memory_folders)
        )
        self._task = asyncio.create_task(self._watch())

    def stop(self) -> None:
        self._task.cancel()

    async def _watch(self) -> None:
        try:
            while True:
                alarm = _growth_alarm(*await to_completion(lambda: (_in_use(_MACHINE), self._check())))
                # Its growth is hidden if others free as much at that very moment, so the boxes also take turns.
                with LOOKOUT.taking_turns("memory", INTERVAL) as seconds:
                    await LOOKOUT.wait([alarm], seconds=seconds)
        finally:
            for descriptor in (self._proc, *self._folders):
                os.close(descriptor)

    def _check(self) -> int:
        """Returns how much more it could have."""
        pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        in_files = sum((usage.f_blocks - usage.f_bfree) * usage.f_frsize for usage in map(os.fstatvfs, self._folders))
        # The first figures are quick, but count a page once for each process that shares it.
        private = {pid: self._kibibytes(pid, "status", "RssAnon") for pid in pids}
        shared = {pid: self._kibibytes(pid, "status", "RssShmem") for pid in pids}

        def room() -> int:
            # Shared memory is mostly those same files, mapped.
            return self._limit - 1024 * sum(private.values()) - max(in_files, 1024 * sum(shared.values()))

        if room() < 0:
            private = {pid: self._kibibytes(pid, "smaps_rollup", "Pss_Anon") or private[pid] for pid in pids}
            shared = {pid: self._kibibytes(pid, "smaps_rollup", "Pss_Shmem") or shared[pid] for pid in pids}
            if pids and room() < 0:
                self._kill(max(pids, key=lambda pid: private[pid] + shared[pid]))
        return room()

    def _kibibytes(self, pid: str, file: str, key: str) -> int:
        try:
            with open(os.open(f"{pid}/{file}", os.O_RDONLY, dir_fd=self._proc), errors="replace") as lines:
                return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))
        except OSError:
            return 0

    def _kill(self, pid: str) -> None:
        with contextlib.suppress(OSError):
            process = os.open(pid, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
            try:
                self.kills += 1
                linux.send_signal(process, signal.SIGKILL)
            finally:
                os.close(process)


def _growth_alarm(in_use: int, room: int) -> Alarm:
    """It rings once the whole machine's use has risen from its lowest by half the room that the box has."""

    def rings(now: int) -> bool:
        nonlocal in_use
        in_use = min(in_use, now)
        return not now or now - in_use >= room / 2

    return Alarm((_in_use, _MACHINE), rings)


def _in_use(path: str) -> int:
    """Of the kinds of memory that the watchdog counts. 0 if that cannot be read."""
    try:
        with open(path) as lines:
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("AnonPages:", "Shmem:")))
    except (OSError, ValueError):
        return 0
