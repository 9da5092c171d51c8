"""Giving a running box the folders that it started without."""

import contextlib
import json
import os
import socket
import stat
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from ..policy.folders import outermost
from . import identity
from .base import Mask, Mount
from .inside import Inside

_PATIENCE = 10


class Attacher:
    """A helper, started ahead of its one use since Python's start takes longer than the work. All of it blocks."""

    def __init__(self, inside: Inside) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_PATIENCE)
        with theirs:
            self._process = inside.start_attaching(theirs.fileno())

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return self._socket.recv(16) == b"ready"
        return False

    def attach(self, layout: Sequence[Mount | Mask]) -> bool:
        owners: list[int] = []
        try:
            items = [_describe(item, owners) for item in layout]
            tops = set(outermost(item.target for item in layout))
            uid, gid = identity.guest_ids()
            request = {"items": items, "tops": [i for i in items if i["target"] in tops], "uid": uid, "gid": gid}
            said = json.dumps(request).encode()
            self._socket.sendall(said[socket.send_fds(self._socket, [said], owners) :])
            self._socket.shutdown(socket.SHUT_WR)
            return self._socket.recv(16) == b"done"
        except (OSError, subprocess.SubprocessError):
            return False

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.kill()
            # Its namespace takes the kernel some milliseconds to undo, which no start need wait for.
            threading.Thread(target=self._process.wait, daemon=True).start()


def _describe(item: Mount | Mask, owners: list[int]) -> dict[str, Any]:
    """`owners` gathers the user namespaces that translate ids."""
    if isinstance(item, Mask):
        return {"target": item.target, "is_folder": item.is_folder, "source": None}
    found = os.stat(item.source if item.descriptor is None else item.descriptor)
    if (mapping := identity.translation(item, found)) is not None and mapping not in owners:
        owners.append(mapping)
    return {
        "target": item.target,
        "is_folder": stat.S_ISDIR(found.st_mode),
        "source": os.path.realpath(item.source) if item.descriptor is None else item.source,
        "inode": [found.st_dev, found.st_ino],
        "writable": item.writable,
        "owners": None if mapping is None else owners.index(mapping),
    }
