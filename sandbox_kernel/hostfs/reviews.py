"""Finding a folder's review. It belongs to the folder, and so outlasts its sandboxes.

STATE/reviews/KEY/   a copy, as `copies` describes it, and beside that:
  folder             the real folder's path
  users              the names and ids of the sandboxes that have used it, as JSON, one on each line
  in-use             each live sandbox holds a shared lock on this
STATE/reviews/KEY.turn   `jupyter sandbox run` locks this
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


def review_dir(places: RuntimePaths, folder: str) -> Path:
    return places.state / "reviews" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]


def join_review(places: RuntimePaths, folder: str, names: Iterable[str]) -> TextIO:
    """The review is kept at least until the file that this returns is closed."""
    home = review_dir(places, folder)
    home.mkdir(0o700, parents=True, exist_ok=True)
    in_use = (home / "in-use").open("a+")
    fcntl.flock(in_use, fcntl.LOCK_SH)
    (home / "folder").write_bytes(os.fsencode(folder))
    with (home / "users").open("a") as users:
        users.writelines(f"{json.dumps(name)}\n" for name in names)
    return in_use


def open_run_lock(places: RuntimePaths, folder: str) -> TextIO:
    """Runs in one folder take turns by it, since each must know which changes are its own."""
    home = review_dir(places, folder)
    home.parent.mkdir(0o700, parents=True, exist_ok=True)
    return home.with_suffix(".turn").open("a")


def _tidy(places: RuntimePaths, folder: str) -> int:
    """Count the pending changes. With none, and no sandbox, the copy is removed."""
    home = review_dir(places, folder)
    with (home / "in-use").open("a+") as in_use:
        is_unused = try_lock(in_use.fileno())
        with WorkspaceCopy.open(home, folder) as copy:
            pending = len(copy.changes())
        if is_unused and not pending:
            # The record goes first: without the files, it would say that all of them were deleted.
            (home / "base.json").unlink(missing_ok=True)
            remove_tree(home / "files")
    return pending


def move_copy_to_backup(places: RuntimePaths, folder: str, saved: Backup) -> None:
    """The whole copy, unread. The next sandbox gets a new one."""
    home = review_dir(places, folder)
    with (home / "in-use").open("a+") as in_use:
        if not try_lock(in_use.fileno()):
            message = printable(f"The copy of {folder} is too large to discard while a sandbox is using it.")
            raise SandboxError("in_use", message, "Shut that folder's sandboxes down first.")
        (home / "base.json").unlink(missing_ok=True)
        (home / "files").rename(saved.ensure_folder() / "files")


def follow_move(places: RuntimePaths, new_path_of: Callable[[str], str]) -> None:
    """Give moved folders their reviews. A copy that a deleted folder left at a new path is kept as a backup."""
    for record in list(places.state.glob("reviews/*/folder")):
        folder = new_path_of(os.fsdecode(record.read_bytes()))
        home = review_dir(places, folder)
        if home != record.parent:
            if has_copy(places, folder):
                move_copy_to_backup(places, folder, Backup(places.state / "replaced"))
            remove_tree(home)
            record.parent.rename(home)
        if (home / "folder").read_bytes() != os.fsencode(folder):
            (home / "folder").write_bytes(os.fsencode(folder))


def first_change_within(places: RuntimePaths, path: str) -> str | None:
    """Return the full path of a change that waits for review at or below `path`, in a copy of a folder above it."""
    for folder in map(str, PurePosixPath(path).parents):
        if has_copy(places, folder):
            with WorkspaceCopy.open(review_dir(places, folder), folder) as copy:
                for change in copy.changes():
                    if within(full := f"{folder}/{change.path}", path):
                        return full
    return None


def enclosing_reviewed_folder(places: RuntimePaths, path: str) -> str | None:
    """The nearest folder, at or above `path`, that has a copy; or else the nearest that has had one."""
    folders = map(str, (PurePosixPath(path), *PurePosixPath(path).parents))
    known = [folder for folder in folders if review_dir(places, folder).exists()]
    return min(known, key=lambda folder: not has_copy(places, folder), default=None)


def has_copy(places: RuntimePaths, folder: str) -> bool:
    return (review_dir(places, folder) / "files").exists()


def reminders(places: RuntimePaths, folder: str) -> list[str]:
    """Tidies, and says what waits."""
    with contextlib.suppress(SandboxError, OSError):
        if pending := _tidy(places, folder):
            return [f"{pending} changes to {folder} {REMINDER}"]
    return []


def folder_used_by(places: RuntimePaths, name: str) -> str | None:
    for users in sorted(places.state.glob("reviews/*/users"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError):
            if json.dumps(name) in users.read_text().splitlines():
                return os.fsdecode(users.with_name("folder").read_bytes())
    return None
