"""A box's cgroups: setting limits for a box that is a plain process tree, and measuring any box from the host.

Asking for a limit does not prove that it holds: systemd accepts a limit whose controller it lacks. So a limit counts
only if it can be read back from the cgroup that the process is in.
"""

import contextlib
import logging
import os
import shutil
import socket
import struct
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..base import Counters, Limits, Usage
from .namespaces import BoxNamespaces

log = logging.getLogger(__name__)

_SCOPE_TIMEOUT = 3.0
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")

LIMIT_FILES = (
    *("memory.max", "memory.swap.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"),
    *("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us", "pids.max"),
)
_CPU_ROUNDING = 0.001
"""Kubernetes rounds a CPU limit to this."""
_PERIOD = 100_000
_NOTE_PREFIX = "cgroup-"
"""Starts the name of a note that lists a box's cgroups, one on each line. A later gateway's sweep reads it."""
CONTROLLERS = {"memory": "memory", "processes": "pids", "cpus": "cpu"}
_REMOVAL_TIMEOUT = 5.0


class SystemdScope:
    """A transient systemd unit that gives a box a cgroup. Where systemd runs, it owns the v2 tree.

    The scope ends by itself once the box has ended and `release` is called or the gateway dies. It needs no sweep.
    """

    def __init__(self, name: str, busctl: list[str]) -> None:
        self.unit = f"{name}.scope"
        self._busctl = busctl
        self._keepalive_process: subprocess.Popen[bytes] | None = None

    @classmethod
    def find(cls, name: str, root: Path) -> "SystemdScope | None":
        """Return a scope that is not yet started, or None if this user has no systemd manager to ask."""
        if not (root / "run/systemd/system").is_dir():
            return None
        uid = os.geteuid()
        bus = root / ("run/dbus/system_bus_socket" if uid == 0 else f"run/user/{uid}/bus")
        program = shutil.which("busctl", path=f"{root / 'usr/bin'}:{root / 'bin'}")
        if program is None or not _shares_our_pids(bus):
            return None
        return cls(name, [program, f"--address=unix:path={bus}"])

    def start(self, pid: int, limits: Limits, is_inside: Callable[[int], bool]) -> bool:
        """Move a process into the scope, and return True if that worked. This blocks for a few seconds at most."""
        deadline = time.monotonic() + _SCOPE_TIMEOUT
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            # systemd removes an empty group at once, and with it the count that says why the box died.
            # This process keeps it until `release`, or until the gateway's end closes the pipe.
            self._keepalive_process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={}
            )
            pids = [pid, self._keepalive_process.pid]
            request = [self.unit, "fail", *_properties(pids, limits), "0"]
            self._call(deadline, "StartTransientUnit", "ssa(sv)a(sa(sv))", *request)
            # The reply only says that a job is queued. If that fails the unit is forgotten, and GetUnit fails.
            while time.monotonic() < deadline:
                for _ in range(50):
                    if all(map(is_inside, pids)):
                        return True
                    time.sleep(0.002)
                self._call(deadline, "GetUnit", "s", self.unit)
        self.release()
        return False

    def release(self) -> None:
        if self._keepalive_process:
            with self._keepalive_process as process:
                process.kill()

    def _call(self, deadline: float, *arguments: str) -> None:
        command = [*self._busctl, "call", *_MANAGER, *arguments]
        timeout = deadline - time.monotonic()
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=timeout, check=True)


def _properties(pids: list[int], limits: Limits) -> list[str]:
    """Return the scope's properties in busctl's notation: their count, then each name, type and value."""
    rows = [
        ("PIDs", "au", len(pids), *pids),
        ("MemoryMax", "t", limits.memory),
        ("MemorySwapMax", "t", 0),
        ("TasksMax", "t", limits.processes),
        ("CPUQuotaPerSecUSec", "t", int(limits.cpus * 1_000_000)),
        # Otherwise one process's OOM kill stops the whole scope. This implies OOMPolicy=continue,
        # which systemd before 253 may refuse by name.
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        # The first process of a pid namespace can ignore any other signal, and so hold up a shutdown.
        ("KillSignal", "i", 9),
    ]
    return [str(len(rows)), *(str(word) for row in rows for word in row)]


def _shares_our_pids(bus: Path) -> bool:
    """Return True if the bus is reachable and in our pid namespace.

    A container may be given its host's bus. To that manager, our pids would name other processes.
    """
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(str(bus))
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    except OSError:
        return False
    return bool(struct.unpack("3i", credentials)[0])


class Cgroups:
    """One box's cgroups: a systemd scope, or else cgroups below the gateway's own.

    A limit that this user may not set is left out of `enforced`. It is not an error.
    """

    def __init__(self, name: str, notes: Path, root: Path = Path("/")) -> None:
        self._name = name
        self._note = notes / f"{_NOTE_PREFIX}{name}"
        self._root = root
        self._tree = root / "sys/fs/cgroup"
        self._v2 = False
        self._scope: SystemdScope | None = None
        self._scope_folder: Path | None = None
        self._folders: dict[str, Path] = {}
        self._counts = {"memory": 0, "processes": 0}

    @property
    def enforced(self) -> frozenset[str]:
        return frozenset(self._folders)

    def confine(self, pid: int, limits: Limits) -> None:
        """Put a process under the limits. It must not have children yet. This blocks."""
        self._v2 = bool(_read(self._tree / "cgroup.controllers"))
        self._scope = SystemdScope.find(self._name, self._root) if self._v2 else None
        if self._scope is None:
            self._create_child_groups(pid, limits)
        # There is no second attempt if this fails: a slow manager could yet move the process out of our group.
        elif self._scope.start(pid, limits, lambda member: self._box_group(member, "") is not None):
            self._scope_folder = self._box_group(pid, "")
        for limit, controller in CONTROLLERS.items():
            folder = self._box_group(pid, controller)
            if folder and limit in _enforced_in(folder, limits):
                self._folders[limit] = folder
        kind = "systemd scope" if self._scope else "cgroup"
        log.debug("The %s %s enforces these limits: %s", kind, self._name, sorted(self._folders))

    def memory_kills(self) -> int:
        return self._count("memory", "memory.events" if self._v2 else "memory.oom_control", "oom_kill")

    def process_refusals(self) -> int | None:
        """Return how many new processes and threads were refused, or None if no cgroup limits them."""
        return self._count("processes", "pids.events", "max") if "processes" in self._folders else None

    def remove(self) -> None:
        """Wait for the last process to leave, and remove the cgroups. The counters keep their last values."""
        self.memory_kills()
        self.process_refusals()
        if self._scope:
            self._scope.release()
        if self._scope_folder:
            deadline = time.monotonic() + _REMOVAL_TIMEOUT
            while "populated 1" in _read(self._scope_folder / "cgroup.events") and time.monotonic() < deadline:
                time.sleep(0.005)
        _remove_noted_groups(self._note)

    def _create_child_groups(self, pid: int, limits: Limits) -> None:
        groups: dict[Path, dict[str, object]] = {}
        for controller, files in _limit_files(limits, self._v2).items():
            own = self._group("self", controller)
            if own and (not self._v2 or controller in _read(own / "cgroup.subtree_control").split()):
                groups.setdefault(own / self._name, {}).update(files)
        for folder, files in groups.items():
            with contextlib.suppress(OSError):
                with self._note.open("a") as note:
                    note.write(f"{folder}\n")
                folder.mkdir(exist_ok=True)
                for name, value in files.items():
                    # A kernel may lack any one file, such as those for swap.
                    with contextlib.suppress(OSError):
                        (folder / name).write_text(str(value))
                (folder / "cgroup.procs").write_text(str(pid))

    def _group(self, process: int | str, controller: str) -> Path | None:
        """Return the folder of a process's cgroup for a controller. In v2, one cgroup has all controllers."""
        hierarchy = "" if self._v2 else controller
        for line in _read(self._root / f"proc/{process}/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if hierarchy in controllers.split(","):
                return self._tree / hierarchy / path.lstrip("/")
        return None

    def _box_group(self, pid: int, controller: str) -> Path | None:
        """Return the process's cgroup if it was made for this box. Any other has shared limits and counters."""
        folder = self._group(pid, controller)
        return folder if folder and folder.name == (self._scope.unit if self._scope else self._name) else None

    def _count(self, limit: str, file: str, key: str) -> int:
        """Read a counter, or return its last value if the cgroup has gone."""
        with contextlib.suppress(KeyError):
            lines = _read(self._folders[limit] / file).splitlines()
            self._counts[limit] = int(dict(line.split() for line in lines)[key])
        return self._counts[limit]


def sweep(notes: Path) -> None:
    """Remove the cgroups that a dead gateway noted in this folder."""
    for note in notes.glob(f"{_NOTE_PREFIX}*"):
        _remove_noted_groups(note)


def _limit_files(limits: Limits, v2: bool) -> dict[str, dict[str, object]]:
    """Return the files to write for each controller, in an order that the kernel accepts."""
    quota = int(limits.cpus * _PERIOD)
    if v2:
        return {
            "memory": {"memory.max": limits.memory, "memory.swap.max": 0},
            "pids": {"pids.max": limits.processes},
            "cpu": {"cpu.max": f"{quota} {_PERIOD}"},
        }
    return {
        "memory": {"memory.limit_in_bytes": limits.memory, "memory.memsw.limit_in_bytes": limits.memory},
        "pids": {"pids.max": limits.processes},
        "cpu": {"cpu.cfs_period_us": _PERIOD, "cpu.cfs_quota_us": quota},
        "cpuacct": {},
    }


def _enforced_in(group: Path, limits: Limits) -> frozenset[str]:
    """Return the names of the limits that this cgroup really enforces."""
    return enforced_by({name: _read(group / name) for name in LIMIT_FILES}, limits)


def enforced_by(files: Mapping[str, str], limits: Limits) -> frozenset[str]:
    """Return the names of the limits that a cgroup enforces, given the text of its `LIMIT_FILES` (v1 or v2)."""
    return frozenset(limit for limit in CONTROLLERS if _is_enforced(defaultdict(str, files), limit, limits))


def _is_enforced(files: Mapping[str, str], limit: str, limits: Limits) -> bool:
    try:
        if limit == "processes":
            return int(files["pids.max"]) <= limits.processes
        if limit == "cpus":
            quota_and_period = files["cpu.max"] or f"{files['cpu.cfs_quota_us']} {files['cpu.cfs_period_us']}"
            quota, period = map(int, quota_and_period.split())
            return 0 < quota < (limits.cpus + _CPU_ROUNDING) * period
        if files["memory.max"]:
            return int(files["memory.max"]) + int(files["memory.swap.max"] or 0) <= limits.memory
        return int(files["memory.memsw.limit_in_bytes"] or files["memory.limit_in_bytes"]) <= limits.memory
    except ValueError:  # "max", or no such file
        return False


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _remove_noted_groups(note: Path) -> None:
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    with contextlib.suppress(FileNotFoundError):
        for folder in map(Path, note.read_text().splitlines()):
            while folder.exists() and time.monotonic() < deadline:
                try:
                    folder.rmdir()
                except OSError:
                    time.sleep(0.005)
        note.unlink()


class UsageMeter:
    """Reads one box's usage and limits from its own cgroups, or else adds up its processes. It blocks briefly."""

    def __init__(self, namespaces: BoxNamespaces, name: str, tree: Path = Path("/sys/fs/cgroup")) -> None:
        """Only a cgroup with `name` in its path belongs to the box. Any other is shared with other processes."""
        self._namespaces = namespaces
        self._name = name
        self._v2 = (tree / "cgroup.controllers").exists()
        self._folders = {
            controller: tree / controller / path.lstrip("/")
            for controllers, path in namespaces.groups()
            for controller in controllers.split(",")
            if name in path
        }

    def usage(self) -> Usage | None:
        """Measure the box. Return None if it has ended."""
        counted = {"cpu": self._cpu(), "memory": self._memory(), "processes": self._number("pids", "pids.current")}
        known = {name: value for name, value in counted.items() if value is not None}
        estimated = frozenset(counted.keys() - known.keys())
        if estimated:
            if (summed := self._namespaces.usage()) is None:
                return None
            known = {"cpu": summed.cpu_seconds, "memory": summed.memory, "processes": summed.processes or 0} | known
        return Usage(known["cpu"], int(known["memory"]), int(known["processes"]), estimated)

    def enforced(self, limits: Limits) -> frozenset[str]:
        """Read the limits back from the box's cgroups. A runtime may put the process one level below the limits."""
        groups = {group for folder in self._folders.values() for group in (folder, *folder.parents)}
        own = (group for group in groups if self._name in str(group))
        return frozenset(limit for group in own for limit in _enforced_in(group, limits))

    def counters(self) -> Counters:
        kills = self._table("memory", "memory.events" if self._v2 else "memory.oom_control").get("oom_kill")
        return Counters(kills, self._table("pids", "pids.events").get("max"))

    def _cpu(self) -> float | None:
        if self._v2:
            microseconds = self._table("cpu", "cpu.stat").get("usage_usec")
            return None if microseconds is None else microseconds / 1e6
        nanoseconds = self._number("cpuacct", "cpuacct.usage")
        return None if nanoseconds is None else nanoseconds / 1e9

    def _memory(self) -> int | None:
        charged = self._number("memory", "memory.current" if self._v2 else "memory.usage_in_bytes")
        return None if charged is None else _without_cache(charged, self._table("memory", "memory.stat"))

    def _number(self, controller: str, file: str) -> int | None:
        text = self._read(controller, file)
        return int(text) if text else None

    def _table(self, controller: str, file: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, self._read(controller, file).splitlines())}

    def _read(self, controller: str, file: str) -> str:
        folder = self._folders.get("" if self._v2 else controller)
        return _read(folder / file) if folder else ""


def usage_from_docker_stats(stats: Mapping[str, Any]) -> Usage | None:
    """Convert Docker's statistics of a container. Return None for a stopped one, whose statistics are empty."""
    try:
        memory = stats["memory_stats"]
        return Usage(
            stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9,
            _without_cache(int(memory["usage"]), memory.get("stats") or {}),
            int(stats["pids_stats"].get("current", 0)),
        )
    except (KeyError, TypeError, ValueError):
        return None


def _without_cache(charged: int, stat: Mapping[str, int]) -> int:
    """Subtract the file cache, which Linux frees before it kills anything. Files in a tmpfs still count."""
    cache = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
    return max(0, charged - cache)
