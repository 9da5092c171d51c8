"""Applying a copy's changes, or discarding them. Whatever either overwrites or deletes is saved first."""

import difflib
import errno
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from ..text import format_size, printable
from .safe_dir import FileStat, SafeDir, mode_for_guest_file
from .transaction import Backup, Transaction
from .workspace_copy import PendingChange, WorkspaceCopy

# The comparison's time grows with the square of the lines.
MAX_FILE_BYTES = 512 << 10
MAX_FILE_LINES = 5000
MAX_LINES = 30_000


def unified_diff(copy: WorkspaceCopy, changes: Sequence[PendingChange]) -> str:
    """Control characters are spelled out, so that no line can hide another."""
    shown, lines_left = [], MAX_LINES
    for change in (change for change in changes if not change.held):
        if lines_left <= 0:
            shown.append("… and more. Name the files that you want to see.")
            break
        masked = copy.masked_text(change.path)  # a guest may ask for the diff too
        old = _lines(copy.real, change.path, change.real) if masked is None else masked.splitlines()
        new = _lines(copy.files, change.path, change.copy)
        lines_left -= len(old or ()) + len(new or ()) + 5
        shown += [printable(line, MAX_FILE_BYTES, keep="\t") for line in _describe(change, old, new)]
    return "\n".join(shown)


def _describe(change: PendingChange, old: list[str] | None, new: list[str] | None) -> Iterator[str]:
    if change.copy and change.copy.is_executable != bool(change.real and change.real.is_executable):
        yield f"{change.path} {'becomes' if change.copy.is_executable else 'is no longer'} executable"
    if old is None or new is None:
        before, after = (format_size(stamp.size) if stamp else "nothing" for stamp in (change.real, change.copy))
        yield f"{change.path} is not text, or is too long to show: {before} becomes {after}"
    else:
        source, target = (f"a/{change.path}" if change.real else "", f"b/{change.path}" if change.copy else "")
        yield from difflib.unified_diff(old, new, source or "/dev/null", target or "/dev/null", lineterm="")


def _lines(tree: SafeDir, path: str, stamp: FileStat | None) -> list[str] | None:
    if stamp is None:
        return []
    try:
        with tree.open(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES or b"\0" in data or data.count(b"\n") > MAX_FILE_LINES:
            return None
        *lines, last = data.decode().split("\n")
    except (OSError, UnicodeDecodeError):
        return None
    return [*lines, f"{last}  (no newline at the end)"] if last else lines


_FULL = (errno.ENOSPC, errno.EDQUOT)


def apply_changes(
    copy: WorkspaceCopy, changes: Sequence[PendingChange], force: bool, transaction: Transaction
) -> dict[str, str]:
    """Returns why, for each change that was not applied. On a full disk, none is."""
    done: list[tuple[PendingChange, FileStat | None]] = []

    def write(change: PendingChange) -> str | None:
        if change.held:
            return change.held
        if change.conflict and not force:
            return "the real file has changed too; --force overwrites it"
        transaction.record_change(change.path, change.real, change.copy and (change.copy.size, change.copy.modified))
        if change.copy:
            copy.real.remove_if_empty(change.path)
        if copy.real.stat(change.path) != change.real:
            return "something else has its name in the real folder"
        if change.copy:
            written = copy.real.copy_from(
                copy.files, change.path, change.copy, mode_for_guest_file(change.real, change.copy)
            )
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


def discard_changes(copy: WorkspaceCopy, changes: Sequence[PendingChange], saved: Backup) -> dict[str, str]:
    def revert(change: PendingChange) -> None:
        saved.save(copy.files, change.path, change.copy)
        copy.take_real(change.path, change.real)
        _prune_folders(change.path, copy.files, unless_in=copy.real)

    return _each(sorted(changes, key=lambda change: change.real is not None), revert)


def _each(
    removals_first: Sequence[PendingChange], settle: Callable[[PendingChange], str | None], fatal: Sequence[int] = ()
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


def _prune_folders(path: str, tree: SafeDir, unless_in: SafeDir) -> None:
    for folder in map(str, PurePosixPath(path).parents[:-1]):
        if not ((other := unless_in.stat(folder)) and other.is_folder):
            tree.remove_if_empty(folder)
