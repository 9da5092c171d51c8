"""Symlinks that make `~/project/data.csv` mean in the sandbox what it means on the host.

The home folder may outlast the box and be shared with other boxes, so it gets one symlink for each top-level name,
and nothing else. That symlink leads into a read-only tree that belongs to this box, which holds the folders on the way
and the symlinks to the mounts:

    ~/proj -> /run/sandbox/home/proj
              /run/sandbox/home/proj/notebooks -> /home/alice/proj/notebooks
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from ...wire.records import HOME_LINKS
from ..files.walk import walk


def create(home: str, links: dict[str, str]) -> None:
    """Make each path in `links`, relative to `home`, lead to its target. Call this once for each box."""
    _build_tree(links)
    if _share_layer(os.path.dirname(home)):
        _remove_stale(home, links)
    for relative in links:
        with contextlib.suppress(OSError):  # the guest's own file is in the way, and must not keep it from starting
            _link(home, relative)


def _build_tree(links: dict[str, str]) -> None:
    for relative, target in links.items():
        os.makedirs(os.path.dirname(f"{HOME_LINKS}/{relative}"), exist_ok=True)
        os.symlink(target, f"{HOME_LINKS}/{relative}")
    if os.path.isdir(HOME_LINKS):
        for entry in walk(HOME_LINKS):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, 0o555)
        os.chmod(HOME_LINKS, 0o555)


def _share_layer(layer: str) -> bool:
    """Take a shared lock on the layer for the life of the box. Return True if no other box has one."""
    descriptor = os.open(layer, os.O_RDONLY)
    is_alone = False
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_alone = True
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return is_alone


def _remove_stale(home: str, links: dict[str, str]) -> None:
    """Remove the symlinks to folders that are no longer shared, and any that lead straight to a mount."""
    with contextlib.suppress(OSError):
        for name in os.listdir(home):
            if _target_of(f"{home}/{name}") == f"{HOME_LINKS}/{name}" and not os.path.lexists(f"{HOME_LINKS}/{name}"):
                os.unlink(f"{home}/{name}")
    for relative, target in links.items():
        # A layer from an earlier release has a direct symlink, inside writable folders of its own.
        folder = os.path.dirname(f"{home}/{relative}")
        if _target_of(f"{home}/{relative}") == target and os.path.realpath(folder) == folder:
            with contextlib.suppress(OSError):
                os.unlink(f"{home}/{relative}")
                while relative := os.path.dirname(relative):
                    os.rmdir(f"{home}/{relative}")


def _link(home: str, relative: str) -> None:
    """Make a symlink at the first part of the path that is not a real folder. A folder with the guest's files stays."""
    prefix = ""
    for name in relative.split("/"):
        prefix += f"/{name}"
        if prefix == f"/{relative}":
            with contextlib.suppress(OSError):  # an empty folder from before the user's folder was shared
                os.rmdir(home + prefix)
        if os.path.islink(home + prefix) or not os.path.isdir(home + prefix):
            os.symlink(HOME_LINKS + prefix, home + prefix)
            return


def _target_of(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
