"""Holding a file or folder open, so that it cannot be swapped between its check and its mount."""

import contextlib
import copy
import os
import stat
from pathlib import PurePosixPath

from ..errors import SandboxError
from ..hostfs.write_history import inode_of

_HOLD = getattr(os, "O_PATH", os.O_RDONLY | os.O_NONBLOCK)  # macOS has no O_PATH, and a pipe would block


class PinnedPath:
    """An open file or folder that was reached without following any symlink.

    While it is open, no other file can get its inode. The constructor raises SandboxError if the path cannot be
    reached.
    """

    def __init__(self, path: str) -> None:
        self.descriptor = os.open("/", _HOLD)
        try:
            for name in PurePosixPath(path).parts[1:]:
                step = os.open(name, _HOLD | os.O_NOFOLLOW, dir_fd=self.descriptor)
                os.close(self.descriptor)
                self.descriptor = step
                if stat.S_ISLNK(os.fstat(step).st_mode):
                    raise OSError(0, "a symlink has taken its place")
        except OSError as error:
            self.close()
            raise moved_error(path, error.strerror or "") from None
        self.inode = inode_of(os.fstat(self.descriptor))

    def location(self) -> str | None:
        """Return the file's current path, or None if it has been deleted or the system cannot tell."""
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{self.descriptor}")
            if inode_of(os.lstat(path)) == self.inode:
                return path
        return None

    def duplicate(self) -> "PinnedPath":
        """Return another hold on the same file, even if that has been moved or replaced."""
        other = copy.copy(self)
        other.descriptor = os.dup(self.descriptor)
        return other

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    __del__ = close


def inode_at(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the device and inode numbers of a path without following a final symlink, or None if that fails."""
    try:
        return inode_of(os.lstat(path))
    except OSError:
        return None


def moved_error(path: str, how: str) -> SandboxError:
    """Build the error for a shared path that is not what it was. `how` says what changed."""
    return SandboxError(
        "workspace_moved",
        f"{path} is no longer the folder that the sandbox was given ({how}).",
        "Check what replaced it. Then shut the kernel down and start a new one.",
    )
