"""What the file service's actions share: checking a path, making way for it, and naming it in an error."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from ...wire import records


class _Placed(OSError):
    """It names the path that the caller knows."""


@contextlib.contextmanager
def about(path: bytes) -> Iterator[None]:
    try:
        yield
    except _Placed:
        raise
    except OSError as error:
        raise _Placed(error.errno, error.strerror, path) from None


def require_file(found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(found.st_mode) else errno.ENXIO, "")


def require_writable(path: bytes) -> None:
    """The mounts say why not. On gVisor, statvfs does not."""
    if not os.access(path, os.W_OK):
        os.stat(path)
        around = {place: is_read_only for place, is_read_only in mounts() if holds(place, os.path.realpath(path))}
        raise OSError(errno.EROFS if around and around[max(around, key=len)] else errno.EACCES, "")


def mounts() -> list[tuple[bytes, bool]]:
    """Where each is, and whether it is read-only."""
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.split(b" ") for line in table]
    return [
        (re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), row[4]), b"ro" in row[5].split(b","))
        for row in rows
    ]


def holds(folder: bytes, path: bytes) -> bool:
    return (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def beside(path: bytes) -> bytes:
    return os.path.join(os.path.dirname(path), records.draft_name().encode())


def make_way(folder: bytes, undo: contextlib.ExitStack) -> None:
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            undo.callback(quietly, os.rmdir, folder)


def quietly(action: Any, *paths: bytes) -> None:
    with contextlib.suppress(OSError):
        action(*paths)
