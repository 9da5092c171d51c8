"""Changing many files of a folder, so that a full disk or a killed gateway leaves them all as they were.

STATE/journals/NAME   JSON Lines: the folder and where its files are saved, and then each change before it is made.
                      Its writer holds a lock on it, and removes it once all changes stand or have been taken back.
"""

import contextlib
import fcntl
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from ..api.paths import try_lock
from .removal import remove_tree
from .safe_dir import FileStat, SafeDir
from .write_history import WriteHistory

KEPT_DAYS = 30


class Backup:
    """A new folder below `parent`, made when there is something to keep."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def save(self, tree: SafeDir, path: str, stamp: FileStat | None) -> None:
        if not stamp or not (stamp.is_file or stamp.is_symlink):
            return
        with SafeDir(str(self.ensure_folder())) as saved:
            saved.copy_from(tree, path, stamp)

    def ensure_folder(self) -> Path:
        if not self.folder.exists():
            self._prune()
            self.folder.mkdir(0o700, parents=True)
        return self.folder

    def _prune(self) -> None:
        for folder in self.folder.parent.glob("*"):
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    remove_tree(folder)


FORMAT = 1
_COARSEST_CLOCK = 2 * 10**9

log = logging.getLogger(__name__)


class Transaction:
    """Leaving it by an exception takes its changes back."""

    def __init__(self, tree: SafeDir, state: Path) -> None:
        self.directory, self.backup = tree, Backup(state / "replaced")
        self._path = state / "journals" / self.backup.folder.name
        self._journal: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.end(stands=not failure)

    def end(self, stands: bool) -> None:
        if self._journal:
            with self._journal:
                if stands or _take_back(self.directory, self._journal):
                    self._path.unlink()

    def commit_with_volume(self, place: str) -> None:
        """After the last change. They then stand, even if this process dies, once a volume has moved to that place."""
        if self._journal:
            self._note(stands_with=place)

    def record_change(self, path: str, before: FileStat | None, after: tuple[int, int] | None) -> None:
        """Call it before each change. `after` are the size and time that it will have, unless it is removed."""
        self.backup.save(self.directory, path, before)
        if self._journal is None:
            self._path.parent.mkdir(0o700, exist_ok=True)
            self._journal = self._path.open("xb+", buffering=0)
            fcntl.flock(self._journal, fcntl.LOCK_EX)
            self._note(
                format=FORMAT, folder=self.directory.path, inode=self.directory.inode, saved=str(self.backup.folder)
            )
        missing = [folder for folder in map(str, PurePosixPath(path).parents[:-1]) if not self.directory.stat(folder)]
        self._note(path=path, before=before, after=after, made=missing)

    def _note(self, **fields: object) -> None:
        assert self._journal
        rest = json.dumps(fields).encode() + b"\n"
        while rest:
            rest = rest[self._journal.write(rest) :]


def recover(state: Path, marks: WriteHistory, is_a_volumes: Callable[[str], object]) -> None:
    """Take back what dead gateways had begun."""
    for path in state.glob("journals/*"):
        with contextlib.suppress(OSError), path.open("rb+") as journal:
            if not (try_lock(journal.fileno()) and os.fstat(journal.fileno()).st_nlink):
                continue
            if not (lines := _lines(journal)):
                if path.stat().st_mtime < time.time() - 60:  # or else its writer is about to lock it
                    path.unlink()
            elif lines[0]["format"] > FORMAT:
                continue
            elif "stands_with" in lines[-1] and is_a_volumes(lines[-1]["stands_with"]):
                path.unlink()
            else:
                # A link that is put back may have been a guest's.
                with SafeDir(lines[0]["folder"]) as tree, marks.writing_for_a_guest(tree.path):
                    if tree.inode[1] != lines[0]["inode"][1] or _take_back(tree, journal):
                        path.unlink()


def _lines(journal: IO[bytes]) -> list[dict[str, Any]]:
    """Without a last one that was cut short."""
    journal.seek(0)
    return [json.loads(line) for line in journal.read().split(b"\n")[:-1]]


def _take_back(tree: SafeDir, journal: IO[bytes]) -> bool:
    """False if it must be tried again. What somebody has changed since is left alone."""
    lines, is_done = [line for line in _lines(journal) if "stands_with" not in line], True
    if lines[1:]:
        with contextlib.suppress(OSError):
            tree.remove_temporary_files(lines[-1]["path"])
    for step in reversed(lines[1:]):
        try:
            _undo(tree, lines[0]["saved"], step["path"], step["before"] and FileStat(*step["before"]), step["after"])
        except OSError as error:
            log.warning("Could not put %a back from %s: %s", step["path"], lines[0]["saved"], error)
            is_done = False
        for folder in step["made"]:
            tree.remove_if_empty(folder)
    return is_done


def _undo(tree: SafeDir, saved: str, path: str, before: FileStat | None, after: list[int] | None) -> None:
    now = tree.stat(path)
    if now and now.is_folder and not before:
        tree.remove_if_empty(path)
    elif before and before.is_folder:
        if not now:
            tree.make_folder(path)
    elif now != before and _is_as_announced(now, after):
        if before:
            with SafeDir(saved) as originals:
                tree.copy_from(originals, path, originals.stat(path) or before)
        else:
            tree.remove(path)


def _is_as_announced(now: FileStat | None, after: list[int] | None) -> bool:
    if not (now and after):
        return not (now or after)
    slack = 0 if now.modified % 1000 else _COARSEST_CLOCK
    return (now.is_symlink or now.size == after[0]) and abs(now.modified - after[1]) <= slack
