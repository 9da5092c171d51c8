"""How often the limits have acted, from the box's own control groups where those are visible."""

from __future__ import annotations

import contextlib
import os


def memory_kills() -> int | None:
    """Podman tells this in no other way."""
    return _read("oom_kill", "memory.events", "memory/memory.oom_control")


def process_refusals() -> int | None:
    return _read("max", "pids.events", "pids/pids.events")


def threads() -> int:
    """For a box whose processes the host cannot see."""
    count = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            count += len(os.listdir(f"/proc/{pid}/task"))
    return count


def _read(key: str, *files: str) -> int | None:
    for file in files:
        with contextlib.suppress(OSError, KeyError), open(f"/sys/fs/cgroup/{file}") as lines:
            return int(dict(line.split() for line in lines)[key])
    return None
