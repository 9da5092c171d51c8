"""A profile's resource limits, with defaults filled in and ceilings applied."""

import os
import shutil
from collections.abc import Iterable, Mapping

import psutil

from ..engines import Box, Capabilities, Limits
from ..errors import SandboxError
from ..policy.settings import Settings

_LEAST_DISK = 16 << 20


def box_limits(settings: Settings, capabilities: Capabilities | None = None) -> Limits:
    """Return a box's limits. The defaults follow the size of the engine's machine, if `capabilities` gives it."""
    profile = settings.profile
    memory = (capabilities and capabilities.memory) or psutil.virtual_memory().total
    cores = (capabilities and capabilities.cpus) or os.cpu_count() or 1
    return Limits(
        memory=int(_capped(settings, "memory", profile.memory or memory // 2)),
        cpus=_capped(settings, "cpus", profile.cpus or cores),
        processes=int(_capped(settings, "processes", profile.processes)),
    )


def default_disk(folders: Iterable[str]) -> dict[int, int]:
    """Return what a sandbox may add to each disk that holds one of these folders, by device number."""
    return {os.stat(folder).st_dev: max(shutil.disk_usage(folder).free // 2, _LEAST_DISK) for folder in folders}


def disk_limit(settings: Settings, default: Mapping[int, int], folder: str | None = None) -> int:
    """Return what a sandbox may add in all, or to the disk that holds `folder`."""
    usual = sum(default.values()) if folder is None else default[os.stat(folder).st_dev]
    return int(_capped(settings, "disk", settings.profile.disk or usual))


def limits_of_disks(settings: Settings, default: Mapping[int, int]) -> Mapping[int, int]:
    """Return the limits that hold for single disks. With `disk` set, or with one disk, there is only the total."""
    return {} if settings.profile.disk or len(default) == 1 else default


def require_enforcement(settings: Settings, box: Box) -> None:
    """Raise SandboxError if the box does not enforce every limit in the ceiling's `require_enforced`."""
    if unenforced := sorted(settings.require_enforced - box.enforced):
        hint = 'Use engine = "docker", or have systemd delegate those cgroup controllers to this user.'
        if "disk" in unenforced:
            hint = "No engine enforces disk: take it out of require_enforced, and use a quota of the file system."
        names = " and ".join(unenforced)
        message = f"The ceiling requires {names} to be enforced, but on {box.engine} that is best effort here."
        raise SandboxError("limit_not_enforced", message, hint)


def _capped(settings: Settings, name: str, requested: float) -> float:
    return min(requested, settings.limit_ceilings.get(name, requested))
