"""Helpers for the file service: check a path, create its parent folders, and name it in an error."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator

from ...wire import records


class _NamedError(OSError):
    """An error whose `filename` is already the path that the client knows."""


@contextlib.contextmanager
def errors_name(path: bytes) -> Iterator[None]:
    """Make `path` the filename of an OSError in the block. When blocks are nested, the innermost one wins."""
    try:
        yield
    except _NamedError:
        raise
    except OSError as error:
        raise _NamedError(error.errno, error.strerror, path) from None


def require_regular_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO, "")


def require_writable(path: bytes) -> None:
    """Raise EROFS or EACCES unless `path` is writable. The mount table tells which: gVisor's statvfs does not."""
    if os.access(path, os.W_OK):
        return
    os.stat(path)  # a missing path gets its own error
    real_path = os.path.realpath(path)
    enclosing = {point: is_read_only for point, is_read_only in mounts() if is_within(real_path, point)}
    is_read_only = bool(enclosing) and enclosing[max(enclosing, key=len)]
    raise OSError(errno.EROFS if is_read_only else errno.EACCES, "")


def mounts() -> list[tuple[bytes, bool]]:
    """Return each mount point, and whether it is read-only."""
    result = []
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            fields = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
            result.append((point, b"ro" in fields[5].split(b",")))
    return result


def is_within(path: bytes, folder: bytes) -> bool:
    """Return True if `path` is `folder` or lies below it."""
    return (path + b"/").startswith(folder.rstrip(b"/") + b"/")


def temporary_sibling(path: bytes) -> bytes:
    """Return a new temporary name in the same folder as `path`."""
    return os.path.join(os.path.dirname(path), records.draft_name().encode())


def make_folders(folder: bytes, undo: contextlib.ExitStack) -> None:
    """Create `folder` and its missing parents. Register the removal of each new one on `undo`."""
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            undo.callback(ignoring_errors, os.rmdir, folder)


def ignoring_errors(action: Callable[..., object], *paths: bytes) -> None:
    with contextlib.suppress(OSError):
        action(*paths)
