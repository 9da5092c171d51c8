"""Where guests have been able to write, and when. The guards ask this; `store.write_history` keeps the records.

No file says who made it. But a guest cannot set a file's creation or change time, so a file that was made and last
changed while no guest could write to its folder is the user's.
"""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

Inode = tuple[int, int]


@dataclass(frozen=True)
class WriteWindow:
    """A time during which a guest could write to a folder. `ended` is infinite while it still can."""

    began: float
    ended: float
    assumed_because: str = ""
    """If the window is only assumed, because its records are missing: the reason, in sentences for the user."""

    @property
    def is_under_way(self) -> bool:
        return self.ended == math.inf

    def covers(self, moment: float) -> bool:
        rounded_down = 2 if moment.is_integer() else 0  # a file system that keeps whole seconds
        return self.began - rounded_down <= moment <= self.ended


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def inode_key(inode: Inode) -> str:
    """Return an inode as the records store it."""
    return f"{inode[0]}:{inode[1]}"


class SymlinkRecords(Protocol):
    """The symlinks that are known to be the user's. A name is a path from the top of the workspace."""

    def has(self, workspace: str, inode: str, name: str, text: str) -> bool: ...

    def all_in(self, workspace: str, inode: str) -> set[tuple[str, str]]:
        """Return the name and the target of each recorded symlink."""

    def change(self, workspace: str, inode: str, links: Mapping[str, str | None]) -> None:
        """Record each name's target, or forget the name where the target is None."""


class WriteHistory(Protocol):
    """The records that the guards read. Every call blocks, and raises SandboxError if the records are unreadable."""

    never_shared: set[str]
    """Folders that are never assumed to be a workspace when the records are lost. Nor is any folder above them."""

    @property
    def own_links(self) -> SymlinkRecords: ...

    def begin(self, sandbox: str, folders: Iterable[str], protected: Iterable[str]) -> None:
        """Open a write window on each folder. Call this before the guest can write there."""

    def writing_for_a_guest(self, folder: str) -> AbstractContextManager[None]:
        """Hold a window open on `folder`, so that what the host writes there counts as a guest's work."""

    def windows(self, folder: str, inode: Inode) -> list[WriteWindow]:
        """Return the write windows of exactly this folder, which is known by its path or its inode."""

    def folder_holding(self, *paths: str) -> str | None:
        """Return the outermost folder above any of `paths` that a guest could ever write."""

    def protected_holding(self, path: str) -> str | None:
        """Return the file or folder, at or above `path`, that guests were kept from writing."""
