"""Show, apply or discard the pending changes of a workspace in review.

Any file that an apply or a discard overwrites or deletes is backed up first.
"""

import difflib
import errno
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import PurePosixPath

from ..text import format_size, printable
from .safe_dir import FileStat, SafeDir, mode_for_guest_file
from .transaction import Backup, Transaction
from .workspace_copy import PendingChange, WorkspaceCopy

# The time to compare two files grows with the square of their lines.
MAX_FILE_BYTES = 512 << 10
MAX_FILE_LINES = 5000
MAX_LINES = 30_000

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def unified_diff(copy: WorkspaceCopy, changes: Sequence[PendingChange]) -> str:
    """Return the changes that can be applied, as a unified diff for people to read.

    Control characters are escaped, so that no line can hide another.
    """
    output = []
    lines_left = MAX_LINES
    for change in changes:
        if change.held:
            continue
        if lines_left <= 0:
            output.append("… and more. Name the files that you want to see.")
            break
        masked = copy.masked_text(change.path)  # a guest can ask for the diff too, and must not see credentials
        old = _read_lines(copy.real, change.path, change.real) if masked is None else masked.splitlines()
        new = _read_lines(copy.files, change.path, change.copy)
        lines_left -= len(old or ()) + len(new or ()) + 5
        output += [printable(line, MAX_FILE_BYTES, keep="\t") for line in _diff_lines(change, old, new)]
    return "\n".join(output)


def apply_changes(
    copy: WorkspaceCopy, changes: Sequence[PendingChange], force: bool, transaction: Transaction
) -> dict[str, str]:
    """Write the changes to the real folder. Return the reason for each path that was not applied.

    `force` applies conflicts too. If the disk is full, roll all changes back and raise the OSError.
    """
    applied: list[tuple[PendingChange, FileStat | None]] = []

    def apply(change: PendingChange) -> str | None:
        if change.held:
            return change.held
        if change.conflict and not force:
            return "the real file has changed too; --force overwrites it"
        after = (change.copy.size, change.copy.modified) if change.copy else None
        transaction.record_change(change.path, change.real, after)
        if change.copy:
            copy.real.remove_if_empty(change.path)
        if copy.real.stat(change.path) != change.real:
            return "something else has its name in the real folder"
        if change.copy:
            mode = mode_for_guest_file(change.real, change.copy)
            applied.append((change, copy.real.copy_from(copy.files, change.path, change.copy, mode)))
        else:
            copy.real.remove(change.path)
            applied.append((change, None))
            _remove_empty_parents(change.path, copy.real, unless_in=copy.files)
        return None

    # Removals go first, so that a file and a folder can change places.
    ordered = sorted(changes, key=lambda change: change.copy is not None)
    with transaction:
        failures = _try_each(ordered, apply, fatal=_DISK_FULL)
    copy.ignore_save_errors = True
    for change, written in applied:
        copy.set_baseline(change.path, written, change.copy)
    return failures


def discard_changes(copy: WorkspaceCopy, changes: Sequence[PendingChange], backup: Backup) -> dict[str, str]:
    """Revert the changes in the copy. Return the reason for each path that was not reverted."""

    def discard(change: PendingChange) -> None:
        backup.save(copy.files, change.path, change.copy)
        copy.revert(change.path, change.real)
        _remove_empty_parents(change.path, copy.files, unless_in=copy.real)

    # Removals go first, so that a file and a folder can change places.
    return _try_each(sorted(changes, key=lambda change: change.real is not None), discard)


def _try_each(
    changes: Sequence[PendingChange], action: Callable[[PendingChange], str | None], fatal: Container[int | None] = ()
) -> dict[str, str]:
    """Call `action` for each change. Collect the reasons that it returns, and its errors unless they are `fatal`."""
    failures = {}
    for change in changes:
        try:
            reason = action(change)
        except OSError as error:
            if error.errno in fatal:
                raise
            reason = error.strerror or str(error)
        if reason:
            failures[change.path] = reason
    return failures


def _remove_empty_parents(path: str, directory: SafeDir, unless_in: SafeDir) -> None:
    for folder in map(str, PurePosixPath(path).parents[:-1]):
        counterpart = unless_in.stat(folder)
        if not (counterpart and counterpart.is_folder):
            directory.remove_if_empty(folder)


def _diff_lines(change: PendingChange, old: list[str] | None, new: list[str] | None) -> Iterator[str]:
    was_executable = bool(change.real and change.real.is_executable)
    if change.copy and change.copy.is_executable != was_executable:
        yield f"{change.path} {'is no longer' if was_executable else 'becomes'} executable"
    if old is None or new is None:
        before = format_size(change.real.size) if change.real else "nothing"
        after = format_size(change.copy.size) if change.copy else "nothing"
        yield f"{change.path} is not text, or is too long to show: {before} becomes {after}"
    else:
        old_name = f"a/{change.path}" if change.real else "/dev/null"
        new_name = f"b/{change.path}" if change.copy else "/dev/null"
        yield from difflib.unified_diff(old, new, old_name, new_name, lineterm="")


def _read_lines(directory: SafeDir, path: str, file_stat: FileStat | None) -> list[str] | None:
    """Return a file's lines, or None if it is unreadable, not text or too long. A missing file has no lines."""
    if file_stat is None:
        return []
    try:
        with directory.open(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES or b"\0" in data or data.count(b"\n") > MAX_FILE_LINES:
            return None
        *lines, last = data.decode().split("\n")
    except (OSError, UnicodeDecodeError):
        return None
    return [*lines, f"{last}  (no newline at the end)"] if last else lines
