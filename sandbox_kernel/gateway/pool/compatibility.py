"""Deciding whether a warm box, which was started for one plan, can serve another."""

import os
from dataclasses import replace
from pathlib import Path

from ...engines import Mask, Mount
from ...planning import Plan, etc, settings_stamps
from ...policy.folders import LAYER, within
from ...policy.settings import Profile

_DIFFERENT_WHEN_WARM = ("home_links", "holders", "is_spare")
"""The keys of the bind request in which a warm box may differ from the plan that it serves."""


def has_fresh_layer(profile: Profile) -> bool:
    """Return True if a profile starts on an empty layer, as a warm box does, and not on a snapshot or a volume."""
    return not (profile.snapshot or any(volume.target == LAYER for volume in profile.volumes))


def missing_mounts(warm: Plan, plan: Plan) -> list[Mount | Mask] | None:
    """Return the mounts that a warm box needs to show exactly what `plan` shows, or None if no mounts can do that."""
    if _fixed_parts(warm) != _fixed_parts(plan):
        return None
    present = warm.box.spec.layout()
    wanted = plan.box.spec.layout()
    added = [item for item in wanted if item not in present]
    tops = [item.target for item in added if isinstance(item, Mount)]

    def is_covered(item: Mount | Mask) -> bool:
        return any(within(item.target, top) for top in tops)

    # A new mount hides what is under it, such as a project's own environment. What is wanted there is added again.
    if not all(map(is_covered, (*added, *(item for item in present if item not in wanted)))):
        return None
    return list(filter(is_covered, wanted))


def with_layer(plan: Plan, layer: Path) -> Plan:
    """Return the plan as it would be with another folder mounted as its layer."""
    spec = plan.box.spec
    mounts = tuple(replace(mount, source=str(layer)) if mount.target == LAYER else mount for mount in spec.mounts)
    return replace(plan, box=replace(plan.box, spec=replace(spec, mounts=mounts)))


def host_state(plan: Plan) -> list[object]:
    """Return a value that changes with the settings, the host's packages, and what the box mounts. This blocks.

    The first item is the stamps of the settings files.
    """
    changing = (*(plan.box.bind["site_folders"] or ()), *etc.copied())
    sources = (mount.source for mount in plan.box.spec.mounts)
    return [
        settings_stamps(plan.network_source.caller),
        *(status and (status.st_ino, status.st_mtime_ns) for status in map(_stat, changing)),
        *(status and (status.st_dev, status.st_ino) for status in map(_stat, sources)),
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
