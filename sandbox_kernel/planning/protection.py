"""The parts of a shared folder that the host may run later, and that the guest therefore can only read."""

import contextlib
import logging
import os
import stat
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import SandboxError
from ..hostfs.safe_dir import SafeDir
from ..hostfs.search import shared_search
from ..policy.autorun_files import is_unprotected
from ..policy.folders import HostFolders, between, outermost, within
from ..text import printable, some_of
from .pins import PinnedPath, inode_at

log = logging.getLogger(__name__)

MAX_PROTECTED = 500
"""The most mounts for protection. Each protected path is one, and so is each folder on the way to it."""


@dataclass(frozen=True)
class Protection:
    """What `protect` found in one folder."""

    paths: list[str]
    """The paths to mount read-only."""
    autorun_files: list[str]
    """Every autorun file that was found. One that is a symlink, or lies in another, is not itself in `paths`."""
    sockets: list[str]
    """The sockets that a program outside the sandbox listens on. They must be hidden."""
    notes: list[str]


def protect(
    folder: str, host: HostFolders, unprotect: Sequence[str], mode: str, clones: Container[str] = ()
) -> Protection:
    """Find what to make read-only in a folder that is shared in this mode: "rw", "ro", or as a "copy"."""

    def still_protected(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not is_unprotected(os.path.relpath(path, folder), unprotect)]

    found = shared_search(folder).run()
    code = still_protected(host.code_inside(folder))
    autorun_files = [path for path in still_protected(found.autorun) if path not in clones]
    # Create each missing entry of PATH or sys.path, or the guest could create and fill it.
    if mode == "rw":
        for path in code:
            with contextlib.suppress(OSError), SafeDir(folder) as tree:
                tree.make_folder(os.path.relpath(path, folder))
    # A locked folder could not be searched, so the guest must not be able to unlock it.
    chosen = (*code, *autorun_files, *_git_folders(folder, autorun_files), *found.locked)
    real = (os.path.realpath(path) for path in chosen if os.path.exists(path))
    paths = outermost(path for path in real if within(path, folder) and path != folder)
    notes = []
    channels = still_protected(found.sockets_and_pipes) if mode != "copy" else []
    sockets = _in_use(channels)
    if sockets:
        notes.append(
            f"A program outside the sandbox uses the socket {some_of(sockets)}, so it is hidden. "
            "To let the code reach that program, list the socket in `unprotect` in sandbox.toml."
        )
    if pipes := [path for path in channels if Path(path).is_fifo()]:
        notes.append(f"{pipes[0]} is a named pipe, through which the sandbox can reach whatever opens it.")
    while mode != "ro" and count_mounts(folder, paths) > MAX_PROTECTED:
        crowded = _most_crowded(folder, paths)
        paths = outermost((*paths, crowded))
        log.debug("Protecting all of %r, which has too many autorun files to mount each", crowded)
        notes.append(
            f"All of {crowded} is read-only, since it holds too many files that the host runs, such as .git, to "
            "protect each by itself. To write there, work in a folder inside it, or list it in `unprotect`."
        )
    return Protection(paths, autorun_files, sockets, notes)


def count_mounts(folder: str, paths: Iterable[str]) -> int:
    """Count the mounts that these paths need, with the folders on the way to them."""
    return len({way for path in paths for way in (*between(folder, path), path)})


def _in_use(paths: Sequence[str]) -> list[str]:
    """Pick the sockets that a program on the host has bound. Stale ones, and those of sandboxes, stay visible.

    Only the file name is compared, since the program may have bound a relative path.
    """
    with contextlib.suppress(psutil.AccessDenied):  # on macOS, where no box can reach a socket of the host's
        if sockets := [path for path in paths if Path(path).is_socket()]:
            bound = {os.path.basename(str(each.laddr)) for each in psutil.net_connections("unix")}
            return [path for path in sockets if os.path.basename(path) in bound]
    return []


def _most_crowded(folder: str, paths: Sequence[str]) -> str:
    """Find the deepest folder that holds most of the protected paths of the fullest subfolder."""
    counts = Counter(way for path in paths for way in between(folder, path))
    most = max(counts.values(), default=0)
    if most < 2:
        raise SandboxError(
            "too_large",
            printable(f"{folder} has {len(paths):,} files or folders that the host runs, too many to protect."),
            'Work in a folder inside it, set workspace = "ro", or list their names in `unprotect` in sandbox.toml.',
        )
    return max((way for way, count in counts.items() if count > most / 2), key=lambda way: way.count("/"))


def _git_folders(folder: str, autorun_files: Iterable[str]) -> Iterator[str]:
    """Yield the repository that each .git file points to, as a worktree's or a submodule's does."""
    for path in (path for path in autorun_files if path.endswith("/.git")):
        with contextlib.suppress(OSError), SafeDir(folder) as tree, tree.open(os.path.relpath(path, folder)) as file:
            line = file.readline(4096)
            if line.startswith(b"gitdir:") and b"\0" not in line:
                yield os.path.join(os.path.dirname(path), os.fsdecode(line.removeprefix(b"gitdir:").strip()))


class GitClones:
    """The repositories that a sandbox has cloned into the user's folders, and may keep writing after a restart.

    Nothing that the guest says counts here. A .git is a clone's only if the host saw that it did not exist before, and
    only while it is that very folder. One that the user puts in its place is protected like any other. The methods
    block.
    """

    def __init__(self) -> None:
        self._pins: deque[PinnedPath] = deque(maxlen=MAX_PROTECTED)
        """The clones' .git folders. While one is held open, no other folder can get its inode."""

    def add(self, path: str, protected: Iterable[PinnedPath]) -> bool:
        """Record a .git that has just appeared.

        Return False if it is not a folder, or is a protected folder under a new name.
        """
        with contextlib.suppress(SandboxError):
            pin = PinnedPath(path)
            if stat.S_ISDIR(os.fstat(pin.descriptor).st_mode) and all(pin.inode != old.inode for old in protected):
                self._pins.append(pin)
                return True
        return False

    def __contains__(self, path: object) -> bool:
        if self._pins and isinstance(path, str) and path.endswith("/.git"):
            return inode_at(path) in [pin.inode for pin in tuple(self._pins)]
        return False
