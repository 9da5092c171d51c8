"""Where reviews are stored. A review belongs to a folder, so it outlasts the folder's sandboxes.

STATE/reviews/KEY/       a copy, as `workspace_copy` describes it, and these files:
  folder                 the real folder's path
  users                  the names and ids of the sandboxes that have used it, one JSON string on each line
  in-use                 each live sandbox holds a shared lock on this file
STATE/reviews/KEY.turn   `jupyter sandbox run` holds an exclusive lock on this file
"""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import TextIO

from ..api.paths import RuntimePaths, try_lock
from ..errors import SandboxError
from ..policy.folders import within
from ..text import printable
from .removal import remove_tree
from .transaction import Backup
from .workspace_copy import WorkspaceCopy

REMINDER = "wait for review: run `jupyter sandbox diff` there."


def review_dir(paths: RuntimePaths, folder: str) -> Path:
    """Return the directory for a folder's review, whether or not it exists."""
    return paths.state / "reviews" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]


def join_review(paths: RuntimePaths, folder: str, names: Iterable[str]) -> TextIO:
    """Register a sandbox, by its `names`, as a user of the review. The copy stays while the returned file is open."""
    review = review_dir(paths, folder)
    review.mkdir(0o700, parents=True, exist_ok=True)
    in_use = (review / "in-use").open("a+")
    fcntl.flock(in_use, fcntl.LOCK_SH)
    (review / "folder").write_bytes(os.fsencode(folder))
    with (review / "users").open("a") as users:
        users.writelines(f"{json.dumps(name)}\n" for name in names)
    return in_use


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
        if (review / "folder").read_bytes() != os.fsencode(folder):
            (review / "folder").write_bytes(os.fsencode(folder))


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
    folders = map(str, (PurePosixPath(path), *PurePosixPath(path).parents))
    reviewed = [folder for folder in folders if review_dir(paths, folder).exists()]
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
    for users in sorted(paths.state.glob("reviews/*/users"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError):
            if json.dumps(name) in users.read_text().splitlines():
                return os.fsdecode(users.with_name("folder").read_bytes())
    return None
