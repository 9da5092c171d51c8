"""The parts of a shared folder that the host runs later, and that the guest therefore only reads."""

import contextlib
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
from ..hostfs.write_history import inode_of
from ..policy.autorun_files import is_unprotected
from ..policy.folders import HostFolders, between, within
from ..text import printable, some_of
from .pins import PinnedPath

MAX_PROTECTED = 500
"""Each protected path is a mount, as is each folder on the way to it. Engines take only so many."""


@dataclass(frozen=True)
class Protection:
    paths: list[str]
    autorun_files: list[str]
    """All that were found. One that is a link, or lies in another, is not among the paths."""
    sockets: list[str]
    """Those at which a program outside the sandbox listens. They are hidden."""
    notes: list[str]


def protect(
    folder: str, host: HostFolders, unprotect: Sequence[str], mode: str, clones: Container[str] = ()
) -> Protection:
    """Find what to make read-only in a folder that is shared in this mode: "rw", "ro", or as a "copy"."""

    def wanted(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not is_unprotected(os.path.relpath(path, folder), unprotect)]

    found = shared_search(folder).run()
    code = wanted(host.code_inside(folder))
    hooks = [path for path in wanted(found.autorun) if path not in clones]
    # An entry of PATH or sys.path that is missing would be the guest's to create.
    for path in code if mode == "rw" else ():
        with contextlib.suppress(OSError), SafeDir(folder) as tree:
            tree.make_folder(os.path.relpath(path, folder))
    # A locked folder could not be searched, so the guest must not be able to unlock it.
    chosen = (*code, *hooks, *_git_folders(folder, hooks), *found.locked)
    real = (os.path.realpath(path) for path in chosen if os.path.exists(path))
    paths = _outermost(folder, (path for path in real if within(path, folder) and path != folder))
    notes = []
    channels = wanted(found.sockets_and_pipes) if mode != "copy" else []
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
        paths = _outermost(folder, (*paths, crowded))
        notes.append(
            f"All of {crowded} is read-only, since it holds too many files that the host runs, such as .git, to "
            "protect each by itself. To write there, work in a folder inside it, or list it in `unprotect`."
        )
    return Protection(paths, hooks, sockets, notes)


def count_mounts(folder: str, paths: Iterable[str]) -> int:
    """Count the mounts that these paths need, with the folders on the way to them."""
    return len({way for path in paths for way in (*between(folder, path), path)})


def _in_use(paths: Sequence[str]) -> list[str]:
    """Pick the sockets that a program on the host has bound. Those of sandboxes, and stale ones, stay the code's.

    Only the name is compared, since the program may have given a relative path.
    """
    with contextlib.suppress(psutil.AccessDenied):  # on macOS, where no box can reach a socket of the host's
        if sockets := [path for path in paths if Path(path).is_socket()]:
            bound = {os.path.basename(str(each.laddr)) for each in psutil.net_connections("unix")}
            return [path for path in sockets if os.path.basename(path) in bound]
    return []


def _outermost(folder: str, paths: Iterable[str]) -> list[str]:
    """Sort the paths, and drop those inside another. Its time grows only with their number."""
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(between(folder, path)))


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


def _git_folders(folder: str, hooks: Iterable[str]) -> Iterator[str]:
    """Where a .git that is a file says that the repository is."""
    for path in (path for path in hooks if path.endswith("/.git")):
        with contextlib.suppress(OSError), SafeDir(folder) as tree, tree.open(os.path.relpath(path, folder)) as file:
            line = file.readline(4096)
            if line.startswith(b"gitdir:") and b"\0" not in line:
                yield os.path.join(os.path.dirname(path), os.fsdecode(line.removeprefix(b"gitdir:").strip()))


class GitClones:
    def __init__(self) -> None:
        self._pins: deque[PinnedPath] = deque(maxlen=MAX_PROTECTED)
        """While a folder is open, no other can be given its inode."""

    def add(self, path: str, protected: Iterable[PinnedPath]) -> bool:
        """Blocks. `path` is a .git that has only just appeared."""
        with contextlib.suppress(SandboxError):
            pin = PinnedPath(path)
            if stat.S_ISDIR(os.fstat(pin.descriptor).st_mode) and all(pin.inode != old.inode for old in protected):
                self._pins.append(pin)
                return True
        return False

    def __contains__(self, path: object) -> bool:
        """Blocks."""
        if self._pins and isinstance(path, str) and path.endswith("/.git"):
            with contextlib.suppress(OSError):
                return inode_of(os.lstat(path)) in [pin.inode for pin in tuple(self._pins)]
        return False
