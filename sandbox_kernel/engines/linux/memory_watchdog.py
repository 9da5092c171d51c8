"""A best-effort memory limit, for a box that has no control group. It runs on the host, out of the guest's reach."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Container, Sequence

from ...aio import to_thread_uncancellable
from ...wire.records import RUN_FOLDER
from ..poller import INTERVAL, POLLER, Watch
from . import syscalls

_MACHINE = "/proc/meminfo"


class MemoryWatchdog:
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
                alarm = _growth_alarm(*await to_thread_uncancellable(lambda: (_in_use(_MACHINE), self._check())))
                # Its growth is hidden if others free as much at that very moment, so the boxes also take turns.
                with POLLER.stagger("memory", INTERVAL) as seconds:
                    await POLLER.wait([alarm], seconds=seconds)
        finally:
            for descriptor in (self._proc, *self._folders):
                os.close(descriptor)

    def _check(self) -> int:
        """Kill a process if the box is over its limit. Return how much more it could have."""
        pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        in_files = sum((usage.f_blocks - usage.f_bfree) * usage.f_frsize for usage in map(os.fstatvfs, self._folders))
        memfds = {pid: self._memfds(pid) for pid in pids}
        open_memfds = {inode: size for held in memfds.values() for inode, size in held.items()}
        for_processes = self._limit - in_files - sum(open_memfds.values())
        # The first figures are quick, but count a page for each process that shares it, and again in its file.
        used = {pid: 1024 * self._kibibytes(pid, "status", "RssAnon:", "RssShmem:") for pid in pids}
        if sum(used.values()) > for_processes:
            used = {pid: self._exact(pid, open_memfds) or used[pid] for pid in pids}
            if pids and sum(used.values()) > for_processes:
                self._kill(max(pids, key=lambda pid: used[pid] + sum(memfds[pid].values())))
        return for_processes - sum(used.values())

    def _memfds(self, pid: str) -> dict[int, int]:
        """Return the size of each memfd that the process has open, by inode. It need not be mapped to take memory."""
        sizes = {}
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = os.open(f"{pid}/fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
            stack.callback(os.close, folder)
            for name in os.listdir(folder):
                # By its link first: the status of a file on a network disk could hang.
                with contextlib.suppress(OSError):
                    if os.readlink(name, dir_fd=folder).startswith("/memfd:"):
                        found = os.stat(name, dir_fd=folder)
                        sizes[found.st_ino] = found.st_blocks * 512
        return sizes

    def _exact(self, pid: str, open_memfds: Container[int]) -> int:
        """Return the process's share of the memory that no file accounts for, or 0 if that cannot be read.

        That is its private memory, and what it maps of anonymous shared memory, System V's and closed memfds.
        """
        kibibytes = self._kibibytes(pid, "smaps_rollup", "Pss_Anon:")
        if kibibytes and self._kibibytes(pid, "status", "RssShmem:"):
            is_uncounted = False
            for words in map(str.split, self._lines(pid, "smaps")):
                if not words[0].endswith(":"):  # a mapping: its addresses, rights, offset, device, inode and name
                    is_shared = words[1].endswith("s") and words[3] == _shared_memory_device()
                    is_uncounted = is_shared and not (words[5].startswith("/memfd:") and int(words[4]) in open_memfds)
                elif is_uncounted and words[0] == "Pss:":
                    kibibytes += int(words[1])
        return 1024 * kibibytes

    def _kibibytes(self, pid: str, file: str, *keys: str) -> int:
        return sum(int(line.split()[1]) for line in self._lines(pid, file) if line.startswith(keys))

    def _lines(self, pid: str, file: str) -> list[str]:
        try:
            descriptor = os.open(f"{pid}/{file}", os.O_RDONLY, dir_fd=self._proc)
            with open(descriptor, errors="replace", newline="\n") as lines:
                return lines.readlines()
        except OSError:
            return []

    def _kill(self, pid: str) -> None:
        with contextlib.suppress(OSError):
            process = os.open(pid, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
            try:
                self.kills += 1
                syscalls.send_signal(process, signal.SIGKILL)
            finally:
                os.close(process)


@functools.cache
def _shared_memory_device() -> str:
    """Return the device of the kernel's own tmpfs, for shared memory that has no folder, as smaps spells it."""
    with open(syscalls.memory_file()) as file:
        device = os.fstat(file.fileno()).st_dev
    return f"{os.major(device):02x}:{os.minor(device):02x}"


def _growth_alarm(in_use: int, room: int) -> Watch:
    """It rings once the whole machine's use has risen from its lowest by half the room that the box has."""

    def rings(now: int) -> bool:
        nonlocal in_use
        in_use = min(in_use, now)
        return not now or now - in_use >= room / 2

    return Watch((_in_use, _MACHINE), rings)


def _in_use(path: str) -> int:
    """Of the kinds of memory that the watchdog counts. 0 if that cannot be read."""
    try:
        with open(path) as lines:
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("AnonPages:", "Shmem:")))
    except (OSError, ValueError):
        return 0


MEMORY_FOLDERS = ("/tmp", "/dev/shm", RUN_FOLDER)
