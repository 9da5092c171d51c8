"""Whether a box that was started for one plan can serve another."""

import os
from dataclasses import replace
from pathlib import Path

from ...engines import Mask, Mount
from ...planning import Plan, etc, settings_stamps
from ...policy.folders import LAYER, within
from ...policy.settings import Profile

_DIFFERENT_WHEN_WARM = ("home_links", "holders", "is_spare")


def has_fresh_layer(profile: Profile) -> bool:
    """Say whether a warm can serve a profile. A snapshot or a volume as the layer is too unlike an empty one."""
    return not (profile.snapshot or any(volume.target == LAYER for volume in profile.volumes))


def missing_mounts(warm: Plan, plan: Plan) -> list[Mount | Mask] | None:
    """What must be attached for the box to show just what `plan` does, or None if nothing would do."""
    if _fixed_parts(warm) != _fixed_parts(plan):
        return None
    present, wanted = warm.box.spec.layout(), plan.box.spec.layout()
    added = [item for item in wanted if item not in present]
    tops = [item.target for item in added if isinstance(item, Mount)]

    def is_covered(item: Mount | Mask) -> bool:
        return any(within(item.target, top) for top in tops)

    # What lies under a new mount no longer shows, be it wanted or not: a project's own environment, for one.
    if not all(map(is_covered, (*added, *(item for item in present if item not in wanted)))):
        return None
    return list(filter(is_covered, wanted))


def with_layer(plan: Plan, layer: Path) -> Plan:
    """Return the plan as it would be with another folder mounted as its layer."""
    spec = plan.box.spec
    mounts = tuple(replace(mount, source=str(layer)) if mount.target == LAYER else mount for mount in spec.mounts)
    return replace(plan, box=replace(plan.box, spec=replace(spec, mounts=mounts)))


def host_state(plan: Plan) -> list[object]:
    """Blocks. It changes with the settings, the host's packages, and what the box present mounted or copied."""
    changing = (*(plan.box.bind["site_folders"] or ()), *etc.copied())
    sources = (mount.source for mount in plan.box.spec.mounts)
    return [
        settings_stamps(plan.network_source.caller),
        *((found.st_ino, found.st_mtime_ns) if (found := _stat(path)) else None for path in changing),
        *((found.st_dev, found.st_ino) if (found := _stat(path)) else None for path in sources),
    ]


def _fixed_parts(plan: Plan) -> object:
    box = plan.box
    bind = {key: value for key, value in box.bind.items() if key not in _DIFFERENT_WHEN_WARM}
    return replace(box, spec=replace(box.spec, mounts=(), masks=()), bind=bind, inodes={})


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
