"""Finding the processes, mounts, cgroups, files and containers that a run has left behind."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

import psutil

from sandbox_kernel.engines.linux.uid_mapping import STAGING
from tests.support.world import World, has_ended

_PR_SET_CHILD_SUBREAPER = 36
_TIMEOUT = 30


def adopt_orphans() -> None:
    """Keep daemonised gateways and containers as descendants of this process, which touches no other process."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


def descendants() -> dict[psutil.Process, str]:
    """Return this process's living descendants with their command lines, oldest first."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not has_ended(process):
                found[process.create_time(), process.pid] = process, " ".join(process.cmdline())
    return dict(found[key] for key in sorted(found))


def unreaped() -> int:
    """Reap the orphans that have ended since the last call, and return how many there were.

    In a container whose first process reaps no orphans, each would stay as a zombie. Docker's shims are not counted.
    """
    count = 0
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.status() == psutil.STATUS_ZOMBIE:
                if not process.name().startswith("containerd"):
                    count += 1
                os.waitpid(process.pid, os.WNOHANG)
    return count


def is_sandboxed(process: psutil.Process) -> bool:
    """Return True if a process is in another PID namespace. Raise OSError if it has ended."""
    return os.readlink(f"/proc/{process.pid}/ns/pid") != os.readlink("/proc/self/ns/pid")


def cpu_seconds(process: psutil.Process) -> float:
    """Return a process's CPU time by its own clock, since the figures in /proc move in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


class LeakTracker:
    """Lists what a test user's gateways have created. Construct it before the first gateway starts."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._before = set(descendants())
        self._names = {world.root.name}

    def remember_ids(self) -> None:
        """Remember the ids of the current gateways and containers. Mounts and cgroups are named after them."""
        self._names |= {folder.name.removeprefix("g-") for folder in self._world.root.glob("sandbox-kernel-*/*/g-*")}
        if self._world.daemon:
            with contextlib.suppress(OSError):  # it has just been killed
                self._names |= {container["Id"] for container in self._world.daemon.containers()}

    def current(self) -> list[str]:
        self.remember_ids()
        daemon = self._world.daemon
        processes = {p: line for p, line in descendants().items() if p not in self._before and not _is_daemon(p)}
        mounts = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
        groups = [folder for folder, _, _ in os.walk("/sys/fs/cgroup")]
        staged = list(map(str, STAGING.glob("*")))
        return [
            *(f"process {process.pid}: {line[:100]!r}" for process, line in processes.items()),
            *(
                f"{kind} {path}"
                for kind, paths in (("mount", mounts), ("control group", groups), ("folder", staged))
                for path in paths
                if any(name in path for name in self._names)
            ),
            *(
                f"file {left}" if isinstance(left, Path) else f"container {left['Names']}"
                for left in self._world.leftovers()
            ),
            *(f"Docker volume {name}" for name in (daemon.volumes() if daemon else ())),
        ]

    def after_stop(self) -> list[str]:
        """Stop the gateways, give them time to clean up, and return what is left."""
        self.remember_ids()
        self._world.cli("gateway", "stop")
        deadline = time.monotonic() + _TIMEOUT
        while (found := self.current()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return found


def _is_daemon(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() in ("dockerd", "containerd")
    return False
