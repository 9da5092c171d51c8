"""Where the workspace appears in the box, and which parts of it are read-only."""

import os
from collections.abc import Mapping, Sequence

from ...engines import Mount
from ...policy.folders import WORKSPACE, between, within
from .workspace import Pin, Workspace


def pin_all(workspace: Workspace, protected: Sequence[str]) -> dict[str, Pin]:
    """A folder on the way to a protected one becomes a mount of its own, so that it cannot be renamed."""
    ways = [folder for path in protected for folder in between(workspace.path, path)]
    return {path: Pin(path) for path in dict.fromkeys((workspace.path, *ways, *protected))}


def workspace_mounts(
    workspace: Workspace, pins: Mapping[str, Pin], protected: Sequence[str], others: Sequence[Mount]
) -> list[Mount]:
    places = [workspace.inside]
    for place in (workspace.alias, WORKSPACE):
        # A second place must not overlap another mount: its mount point would be made in the user's folder.
        taken = (*places, *(mount.target for mount in others))
        if place and not any(within(place, other) or within(other, place) for other in taken):
            places.append(place)
    return [
        Mount(path, place + path.removeprefix(workspace.path), path not in protected, True, pin.descriptor)
        for place in places
        for path, pin in pins.items()
    ]


def home_link(workspace: Workspace, home: str) -> tuple[str, str] | None:
    """The workspace's path from the user's home folder, and where that is in the box."""
    for path, base in ((workspace.alias, home), (workspace.path, os.path.realpath(home))):
        if workspace.shared and path and within(path, base) and base != "/":
            return os.path.relpath(path, base), workspace.inside
    return None
