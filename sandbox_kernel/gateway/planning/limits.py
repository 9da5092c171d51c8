"""A profile's limits, with their defaults and under their ceilings."""

import os
import shutil
from collections.abc import Iterable

import psutil

from ...engines import Box, Capabilities, Limits
from ...errors import SandboxError
from ...policy.settings import Settings


def box_limits(settings: Settings, can: Capabilities | None = None) -> Limits:
    """The defaults go by the engine's machine, where `can` tells its size."""
    profile = settings.profile
    memory = (can and can.memory) or psutil.virtual_memory().total
    cores = (can and can.cpus) or os.cpu_count() or 1
    return Limits(
        memory=int(_capped(settings, "memory", profile.memory or memory // 2)),
        cpus=_capped(settings, "cpus", profile.cpus or cores),
        processes=int(_capped(settings, "processes", profile.processes)),
    )


def default_disk(folders: Iterable[str]) -> int:
    return max(min(shutil.disk_usage(folder).free for folder in folders) // 2, 16 << 20)


def disk_limit(settings: Settings, default: int) -> int:
    return int(_capped(settings, "disk", settings.profile.disk or default))


def require_enforcement(settings: Settings, box: Box) -> None:
    if loose := sorted(settings.require_enforced - box.enforced):
        raise SandboxError(
            "limit_not_enforced",
            f"The ceiling requires {' and '.join(loose)} to be enforced, but on {box.engine} that is best effort here.",
            "No engine enforces disk: take it out of require_enforced, and use a quota of the file system."
            if "disk" in loose
            else 'Use engine = "docker", or have systemd delegate those cgroup controllers to this user.',
        )


def _capped(settings: Settings, name: str, wanted: float) -> float:
    return min(wanted, settings.limit_ceilings.get(name, wanted))
