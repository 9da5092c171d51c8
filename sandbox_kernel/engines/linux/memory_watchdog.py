"""A best-effort memory limit for a box that has no cgroup. It runs on the host, out of the guest's reach."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
from collections.abc import Container, Sequence

from ...aio import to_thread_uncancellable
from ...wire.records import RUN_FOLDER
from ..poller import INTERVAL, POLLER, Watch
from . import syscalls

log = logging.getLogger(__name__)

_MEMINFO = "/proc/meminfo"

MEMORY_FOLDERS = ("/tmp", "/dev/shm", RUN_FOLDER)
"""A box's tmpfs folders. Files in them count as memory."""


class MemoryWatchdog:
    """Kills the box's largest process whenever its processes and in-memory files together exceed the limit."""

    def __init__(self, first_pid: int, limit: int, memory_folders: Sequence[str]) -> None:
        """Start watching. Call this before any guest code runs, since it opens the box's /proc and keeps it."""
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
                watch = await to_thread_uncancellable(self._check_and_watch)
                # The watch misses growth if others free as much at the same moment, so boxes are also checked in turn.
                with POLLER.stagger("memory", INTERVAL) as seconds:
                    await POLLER.wait([watch], seconds=seconds)
        finally:
            for descriptor in (self._proc, *self._folders):
                os.close(descriptor)

    def _check_and_watch(self) -> Watch:
        in_use = _machine_memory_in_use(_MEMINFO)  # read first, so that growth during the check triggers the watch
        return _growth_watch(in_use, self._check())

    def _check(self) -> int:
        """Kill a process if the box is over its limit. Return how many more bytes the box may use."""
        pids = [name for name in os.listdir(self._proc) if name.isdigit()]
        in_files = sum((usage.f_blocks - usage.f_bfree) * usage.f_frsize for usage in map(os.fstatvfs, self._folders))
        memfds = {pid: self._memfds(pid) for pid in pids}
        open_memfds = {inode: size for held in memfds.values() for inode, size in held.items()}
        for_processes = self._limit - in_files - sum(open_memfds.values())
        # These figures are quick to read, but count a shared page once for each process and again in its file.
        used = {pid: 1024 * self._kibibytes(pid, "status", "RssAnon:", "RssShmem:") for pid in pids}
        if sum(used.values()) > for_processes:
            used = {pid: self._exact_usage(pid, open_memfds) or used[pid] for pid in pids}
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
                # Read the symlink first, because stat on a file of a network disk could hang.
                with contextlib.suppress(OSError):
                    if os.readlink(name, dir_fd=folder).startswith("/memfd:"):
                        info = os.stat(name, dir_fd=folder)
                        sizes[info.st_ino] = info.st_blocks * 512
        return sizes

    def _exact_usage(self, pid: str, open_memfds: Container[int]) -> int:
        """Return the process's share of the memory that no file accounts for, or 0 if that cannot be read.

        That is its private memory, and what it maps of anonymous shared memory, System V segments and closed memfds.
        """
        kibibytes = self._kibibytes(pid, "smaps_rollup", "Pss_Anon:")
        if kibibytes and self._kibibytes(pid, "status", "RssShmem:"):
            is_uncounted = False
            for fields in map(str.split, self._lines(pid, "smaps")):
                if not fields[0].endswith(":"):  # a mapping: its addresses, rights, offset, device, inode and name
                    is_shared = fields[1].endswith("s") and fields[3] == _shared_memory_device()
                    is_uncounted = is_shared and not (fields[5].startswith("/memfd:") and int(fields[4]) in open_memfds)
                elif is_uncounted and fields[0] == "Pss:":
                    kibibytes += int(fields[1])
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
                log.debug("Killing process %s of a box that is over its memory limit of %d bytes", pid, self._limit)
                syscalls.send_signal(process, signal.SIGKILL)
            finally:
                os.close(process)


@functools.cache
def _shared_memory_device() -> str:
    """Return the device of the kernel's own tmpfs, for shared memory that has no folder, as smaps spells it."""
    with open(syscalls.memory_file()) as file:
        device = os.fstat(file.fileno()).st_dev
    return f"{os.major(device):02x}:{os.minor(device):02x}"


def _growth_watch(in_use: int, headroom: int) -> Watch:
    """Return a watch for a rise of the whole machine's memory, from its lowest, by half the box's headroom."""

    def triggered(now: int) -> bool:
        nonlocal in_use
        in_use = min(in_use, now)
        return not now or now - in_use >= headroom / 2

    return Watch((_machine_memory_in_use, _MEMINFO), triggered)


def _machine_memory_in_use(path: str) -> int:
    """Return the machine's use of the kinds of memory that the watchdog counts, or 0 if unreadable."""
    try:
        with open(path) as lines:
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("AnonPages:", "Shmem:")))
    except (OSError, ValueError):
        return 0
