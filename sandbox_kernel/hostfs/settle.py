"""Applying a copy's changes, or discarding them. Whatever either overwrites or deletes is saved first."""

import contextlib
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from .copies import Change, Copy
from .tree import Stamp, Tree

KEPT_DAYS = 30


class Saved:
    """A new folder below `parent`, made when there is something to keep."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def keep(self, tree: Tree, path: str, stamp: Stamp | None) -> None:
        if not stamp or not (stamp.is_file or stamp.is_link):
            return
        if not self.folder.exists():
            self._prune()
            self.folder.mkdir(0o700, parents=True)
        with Tree(str(self.folder)) as saved:
            saved.copy(tree, path, stamp)

    def _prune(self) -> None:
        for folder in self.folder.parent.glob("*"):
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    shutil.rmtree(folder)


def apply(copy: Copy, changes: Sequence[Change], force: bool, saved: Saved) -> dict[str, str]:
    """Returns why, for each change that was not applied."""

    def write(change: Change) -> str | None:
        if change.held:
            return change.held
        if change.conflict and not force:
            return "the real file has changed too; --force overwrites it"
        saved.keep(copy.real, change.path, change.real)
        if change.copy:
            copy.real.remove_if_empty(change.path)
        if copy.real.stamp(change.path) != change.real:
            return "something else has its name in the real folder"
        if change.copy:
            written = copy.real.copy(copy.files, change.path, change.copy, mode_for(change.real, change.copy))
            copy.agree(change.path, written, change.copy)
        else:
            copy.real.remove(change.path)
            copy.agree(change.path, None, None)
            _prune_folders(change.path, copy.real, unless_in=copy.files)
        return None

    return _each(sorted(changes, key=lambda change: change.copy is not None), write)


def discard(copy: Copy, changes: Sequence[Change], saved: Saved) -> dict[str, str]:
    def revert(change: Change) -> None:
        saved.keep(copy.files, change.path, change.copy)
        copy.take_real(change.path, change.real)
        _prune_folders(change.path, copy.files, unless_in=copy.real)

    return _each(sorted(changes, key=lambda change: change.real is not None), revert)


def _each(removals_first: Sequence[Change], settle: Callable[[Change], str | None]) -> dict[str, str]:
    """In that order, a file and a folder can change places."""
    left = {}
    for change in removals_first:
        try:
            why = settle(change)
        except OSError as error:
            why = error.strerror or str(error)
        if why:
            left[change.path] = why
    return left


def mode_for(real: Stamp | None, copy: Stamp) -> int:
    """The guest says whether a file is a program. It does not choose who else may use it."""
    mode = real.mode if real and real.is_file else copy.mode & 0o644 | 0o600
    return mode | (mode & 0o444) >> 2 if copy.is_program else mode & ~0o111


def _prune_folders(path: str, tree: Tree, unless_in: Tree) -> None:
    for folder in map(str, PurePosixPath(path).parents[:-1]):
        if not ((other := unless_in.stamp(folder)) and other.is_folder):
            tree.remove_if_empty(folder)
