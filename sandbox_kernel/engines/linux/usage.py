"""Measuring a box from the host: by its own cgroups, or else by adding up its processes."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import Counters, Limits, Usage
from . import cgroups
from .namespaces import BoxNamespaces


class UsageMeter:
    """Reads the usage and the limits of one box. Its methods block briefly."""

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
        return frozenset(limit for group in own for limit in cgroups.enforced_in(group, limits))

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
        with contextlib.suppress(KeyError, OSError):
            return (self._folders["" if self._v2 else controller] / file).read_text()
        return ""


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
