"""Applying a copy's changes, or discarding them. Whatever either overwrites or deletes is saved first."""

import errno
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from .copies import Change, Copy
from .replaced import Saved
from .transaction import Transaction
from .tree import Stamp, Tree

_FULL = (errno.ENOSPC, errno.EDQUOT)


def apply(copy: Copy, changes: Sequence[Change], force: bool, transaction: Transaction) -> dict[str, str]:
    """Returns why, for each change that was not applied. On a full disk, none is."""
    done: list[tuple[Change, Stamp | None]] = []

    def write(change: Change) -> str | None:
        if change.held:
            return change.held
        if change.conflict and not force:
            return "the real file has changed too; --force overwrites it"
        transaction.announce(change.path, change.real, change.copy and (change.copy.size, change.copy.modified))
        if change.copy:
            copy.real.remove_if_empty(change.path)
        if copy.real.stamp(change.path) != change.real:
            return "something else has its name in the real folder"
        if change.copy:
            written = copy.real.copy(copy.files, change.path, change.copy, mode_for(change.real, change.copy))
            done.append((change, written))
        else:
            copy.real.remove(change.path)
            done.append((change, None))
            _prune_folders(change.path, copy.real, unless_in=copy.files)
        return None

    with transaction:
        left = _each(sorted(changes, key=lambda change: change.copy is not None), write, fatal=_FULL)
    copy.may_stay_unsaved = True
    for change, written in done:
        copy.agree(change.path, written, change.copy)
    return left


def discard(copy: Copy, changes: Sequence[Change], saved: Saved) -> dict[str, str]:
    def revert(change: Change) -> None:
        saved.keep(copy.files, change.path, change.copy)
        copy.take_real(change.path, change.real)
        _prune_folders(change.path, copy.files, unless_in=copy.real)

    return _each(sorted(changes, key=lambda change: change.real is not None), revert)


def _each(
    removals_first: Sequence[Change], settle: Callable[[Change], str | None], fatal: Sequence[int] = ()
) -> dict[str, str]:
    """In that order, a file and a folder can change places."""
    left = {}
    for change in removals_first:
        try:
            why = settle(change)
        except OSError as error:
            if error.errno in fatal:
                raise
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
