"""Store reviews, and show, apply or discard their changes. A review belongs to a folder, and outlasts its sandboxes.

Any file that an apply or a discard overwrites or deletes is backed up first.

STATE/reviews/KEY/       a copy, as `workspace_copy` describes it, and these files:
  folder                 the real folder's path
  users                  the names and ids of the sandboxes that have used it, one JSON string on each line
  in-use                 each live sandbox holds a shared lock on this file
STATE/reviews/KEY.turn   `jupyter sandbox run` holds an exclusive lock on this file
"""

import contextlib
import difflib
import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TextIO

from ..api.paths import RuntimePaths, try_lock
from ..errors import SandboxError
from ..policy.folders import path_and_parents, within
from ..text import format_size, printable
from ..wire.records import draft_name
from .folders import remove_tree
from .safe_dir import FileStat, SafeDir, mode_for_guest_file
from .transaction import Backup, Transaction
from .workspace_copy import PendingChange, WorkspaceCopy

REMINDER = "wait for review: run `jupyter sandbox diff` there."
# The time to compare two files grows with the square of their lines.
MAX_FILE_BYTES = 512 << 10
MAX_FILE_LINES = 5000
MAX_LINES = 30_000

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def review_dir(paths: RuntimePaths, folder: str) -> Path:
    """Return the directory for a folder's review, whether or not it exists."""
    return paths.state / "reviews" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]


def join_review(paths: RuntimePaths, folder: str, names: Iterable[str]) -> TextIO:
    """Register a sandbox, by its `names`, as a user of the review. The copy stays while the returned file is open."""
    review = review_dir(paths, folder)
    review.mkdir(0o700, parents=True, exist_ok=True)
    _record_folder(review, folder)
    in_use = (review / "in-use").open("a+")
    fcntl.flock(in_use, fcntl.LOCK_SH)
    with (review / "users").open("a") as users:
        users.writelines(f"{json.dumps(name)}\n" for name in names)
    return in_use


def _record_folder(review: Path, folder: str) -> None:
    """Write the real folder's path. The file is replaced whole, since `follow_move` would misfile an empty one."""
    record = review / "folder"
    if not record.exists() or record.read_bytes() != os.fsencode(folder):
        draft = review / draft_name()
        draft.write_bytes(os.fsencode(folder))
        draft.replace(record)


def open_run_lock(paths: RuntimePaths, folder: str) -> TextIO:
    """Open the file that each `jupyter sandbox run` in a folder locks, so that it knows which changes are its own."""
    review = review_dir(paths, folder)
    review.parent.mkdir(0o700, parents=True, exist_ok=True)
    return review.with_suffix(".turn").open("a")


def _count_or_remove(paths: RuntimePaths, folder: str) -> int:
    """Return the number of pending changes. If there are none and no sandbox uses the copy, remove the copy."""
    review = review_dir(paths, folder)
    with (review / "in-use").open("a+") as in_use:
        is_unused = try_lock(in_use.fileno())
        with WorkspaceCopy.open(review, folder) as copy:
            pending = len(copy.changes())
        if is_unused and not pending:
            # Remove the baselines first: without the files, they would show every file as deleted.
            (review / "base.json").unlink(missing_ok=True)
            remove_tree(review / "files")
    return pending


def move_copy_to_backup(paths: RuntimePaths, folder: str, backup: Backup) -> None:
    """Move the whole copy into `backup` without reading it. The next sandbox gets a new copy."""
    review = review_dir(paths, folder)
    with (review / "in-use").open("a+") as in_use:
        if not try_lock(in_use.fileno()):
            message = printable(f"The copy of {folder} is too large to discard while a sandbox is using it.")
            raise SandboxError("in_use", message, "Shut that folder's sandboxes down first.")
        (review / "base.json").unlink(missing_ok=True)
        (review / "files").rename(backup.ensure_folder() / "files")


def follow_move(paths: RuntimePaths, new_path_of: Callable[[str], str]) -> None:
    """File each review under its folder's new path, after folders have moved.

    If a deleted folder left a copy under that path, the copy is moved to a backup.
    """
    for record in list(paths.state.glob("reviews/*/folder")):
        folder = new_path_of(os.fsdecode(record.read_bytes()))
        review = review_dir(paths, folder)
        if review != record.parent:
            if has_copy(paths, folder):
                move_copy_to_backup(paths, folder, Backup(paths.state / "replaced"))
            remove_tree(review)
            record.parent.rename(review)
        _record_folder(review, folder)


def first_change_within(paths: RuntimePaths, path: str) -> str | None:
    """Return the full path of a change that waits for review at or below `path`, in a copy of a folder above it."""
    for folder in map(str, PurePosixPath(path).parents):
        if has_copy(paths, folder):
            with WorkspaceCopy.open(review_dir(paths, folder), folder) as copy:
                for change in copy.changes():
                    changed_path = f"{folder}/{change.path}"
                    if within(changed_path, path):
                        return changed_path
    return None


def enclosing_reviewed_folder(paths: RuntimePaths, path: str) -> str | None:
    """Return the nearest folder at or above `path` that has a copy, or else the nearest that once had one."""
    reviewed = [folder for folder in path_and_parents(path) if review_dir(paths, folder).exists()]
    return min(reviewed, key=lambda folder: not has_copy(paths, folder), default=None)


def has_copy(paths: RuntimePaths, folder: str) -> bool:
    return (review_dir(paths, folder) / "files").exists()


def reminders(paths: RuntimePaths, folder: str) -> list[str]:
    """Return a notice about the folder's pending changes, if it has any. An unused, unchanged copy is removed."""
    with contextlib.suppress(SandboxError, OSError):
        if pending := _count_or_remove(paths, folder):
            return [f"{pending} changes to {folder} {REMINDER}"]
    return []


def folder_used_by(paths: RuntimePaths, name: str) -> str | None:
    """Return the most recently used folder in review that a sandbox with this name or id has had."""
    last_used = {}
    for users in paths.state.glob("reviews/*/users"):
        with contextlib.suppress(OSError):  # the review has just moved
            if json.dumps(name) in users.read_text().splitlines():
                last_used[os.fsdecode(users.with_name("folder").read_bytes())] = users.stat().st_mtime_ns
    return max(last_used, key=last_used.__getitem__, default=None)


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
