"""What a run has started on this machine, and what is left of it."""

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
    """Gateways and containers leave their parents. So they stay below this process, which touches no others."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


def descendants() -> dict[psutil.Process, str]:
    """With their command lines, oldest first."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not has_ended(process):
                found[process.create_time(), process.pid] = process, " ".join(process.cmdline())
    return dict(found[key] for key in sorted(found))


def unreaped() -> int:
    """How many processes have ended with nothing to wait for them, since the last call. They are waited for now.

    Where the first process of a container waits for no orphans, each would stay. Docker's shims are Docker's affair.
    """
    count = 0
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.status() == psutil.STATUS_ZOMBIE:
                count += not process.name().startswith("containerd")
                os.waitpid(process.pid, os.WNOHANG)
    return count


def is_sandboxed(process: psutil.Process) -> bool:
    """Raises OSError if it has gone."""
    return os.readlink(f"/proc/{process.pid}/ns/pid") != os.readlink("/proc/self/ns/pid")


def cpu_seconds(process: psutil.Process) -> float:
    """By its own clock, since the figures in /proc move in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


class LeakTracker:
    """Make it before the world's first gateway starts."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._before = set(descendants())
        self._names = {world.root.name}

    def remember_ids(self) -> None:
        """Learn the ids of the gateways and containers that there are now. Mounts and groups are named by them."""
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
        """Stop the gateways, and give them time to clean up."""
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
