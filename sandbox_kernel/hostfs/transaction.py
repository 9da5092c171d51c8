"""Recoverable changes to a folder: backups of what is replaced, and transactions over many files.

If the disk fills up or the gateway is killed during a transaction, all of its files go back to how they were.

STATE/replaced/NAME/   a backup
STATE/journals/NAME    a journal, in JSON Lines. The first line names the folder and the backup. Each change is written
                       before it is made. The writer locks the journal, and removes it after a commit or a rollback.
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
from .folders import remove_tree
from .safe_dir import FileStat, SafeDir
from .write_history import WriteHistory

KEPT_DAYS = 30
"""How long a backup is kept."""
FORMAT = 1
_COARSEST_MTIME_NS = 2 * 10**9

log = logging.getLogger(__name__)


class Backup:
    """A new folder in `parent` for the files that one operation overwrites or removes. It is created on first use."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def save(self, directory: SafeDir, path: str, expected: FileStat | None) -> None:
        """Copy a file or symlink into the backup, and ignore anything else. Raise OSError if its stat has changed."""
        if expected and (expected.is_file or expected.is_symlink):
            with SafeDir(str(self.ensure_folder())) as backup:
                backup.copy_from(directory, path, expected)

    def ensure_folder(self) -> Path:
        """Return the backup's folder. Creating it also removes the backups that have expired."""
        if not self.folder.exists():
            self._remove_expired()
            self.folder.mkdir(0o700, parents=True)
        return self.folder

    def _remove_expired(self) -> None:
        for folder in self.folder.parent.glob("*"):
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    remove_tree(folder)


class Transaction:
    """A set of changes to `directory` that can be rolled back. The caller makes each one after `record_change`.

    As a context manager it commits on success, and rolls back after an exception.
    """

    def __init__(self, directory: SafeDir, state: Path) -> None:
        self.directory = directory
        self.backup = Backup(state / "replaced")
        self._journal_path = state / "journals" / self.backup.folder.name
        self._journal: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.end(commit=not error_type)

    def end(self, commit: bool) -> None:
        """Commit or roll back. If the rollback is incomplete, the journal stays for `recover`."""
        if self._journal:
            with self._journal:
                if commit or _roll_back(self.directory, self._journal):
                    self._journal_path.unlink()

    def commit_with_volume(self, place: str) -> None:
        """Make the changes count as committed once a volume has moved to `place`, even if this process then dies.

        Call this after the last change.
        """
        if self._journal:
            self._append(stands_with=place)

    def record_change(self, path: str, before: FileStat | None, after: tuple[int, int] | None) -> None:
        """Back up `path` and write its change to the journal. Call this before making the change.

        `after` is the size and the modification time that the file will have, or None if it will be removed.
        """
        self.backup.save(self.directory, path, before)
        if self._journal is None:
            self._journal_path.parent.mkdir(0o700, exist_ok=True)
            self._journal = self._journal_path.open("xb+", buffering=0)
            fcntl.flock(self._journal, fcntl.LOCK_EX)
            self._append(
                format=FORMAT, folder=self.directory.path, inode=self.directory.inode, saved=str(self.backup.folder)
            )
        parents = map(str, PurePosixPath(path).parents[:-1])
        missing = [folder for folder in parents if not self.directory.stat(folder)]
        self._append(path=path, before=before, after=after, made=missing)

    def _append(self, **fields: object) -> None:
        assert self._journal
        unwritten = json.dumps(fields).encode() + b"\n"
        while unwritten:
            unwritten = unwritten[self._journal.write(unwritten) :]


def recover(state: Path, history: WriteHistory, has_volume_at: Callable[[str], object]) -> None:
    """Roll back the transactions that dead gateways left unfinished. For `has_volume_at`, see `commit_with_volume`."""
    for path in state.glob("journals/*"):
        with contextlib.suppress(OSError), path.open("rb+") as journal:
            if not (try_lock(journal.fileno()) and os.fstat(journal.fileno()).st_nlink):
                continue  # its writer is still running, or has just finished
            lines = _read_journal(journal)
            if not lines:
                if path.stat().st_mtime < time.time() - 60:  # the writer of a newer one may be about to lock it
                    path.unlink()
            elif lines[0]["format"] > FORMAT:
                continue
            elif "stands_with" in lines[-1] and has_volume_at(lines[-1]["stands_with"]):
                path.unlink()
            else:
                log.debug("Rolling back an unfinished transaction in %r", lines[0]["folder"])
                # A symlink that is put back may be a guest's, and must not look like the user's.
                with SafeDir(lines[0]["folder"]) as directory, history.writing_for_a_guest(directory.path):
                    is_another_folder = directory.inode[1] != lines[0]["inode"][1]
                    if is_another_folder or _roll_back(directory, journal):
                        path.unlink()


def _read_journal(journal: IO[bytes]) -> list[dict[str, Any]]:
    """Parse the journal's lines, leaving out an incomplete last line."""
    journal.seek(0)
    return [json.loads(line) for line in journal.read().split(b"\n")[:-1]]


def _roll_back(directory: SafeDir, journal: IO[bytes]) -> bool:
    """Undo the journal's changes, except to files that changed again since. Return False if a retry is needed."""
    lines = [line for line in _read_journal(journal) if "stands_with" not in line]
    if len(lines) < 2:
        return True
    header, *changes = lines
    with contextlib.suppress(OSError):
        directory.remove_temporary_files(changes[-1]["path"])
    is_complete = True
    for change in reversed(changes):
        before = FileStat(*change["before"]) if change["before"] else None
        try:
            _undo(directory, header["saved"], change["path"], before, change["after"])
        except OSError as error:
            log.warning("Could not put %a back from %s: %s", change["path"], header["saved"], error)
            is_complete = False
        for folder in change["made"]:
            directory.remove_if_empty(folder)
    return is_complete


def _undo(directory: SafeDir, backup: str, path: str, before: FileStat | None, after: list[int] | None) -> None:
    current = directory.stat(path)
    if current and current.is_folder and not before:
        directory.remove_if_empty(path)
    elif before and before.is_folder:
        if not current:
            directory.make_folder(path)
    elif current != before and _matches_journal(current, after):
        if before:
            with SafeDir(backup) as originals:
                directory.copy_from(originals, path, originals.stat(path) or before)
        else:
            directory.remove(path)


def _matches_journal(current: FileStat | None, after: list[int] | None) -> bool:
    """Return True if a file is still as the transaction left it."""
    if not (current and after):
        return not (current or after)
    size, modified = after
    may_be_rounded = current.modified % 1000 == 0  # some file systems keep coarse times
    tolerance = _COARSEST_MTIME_NS if may_be_rounded else 0
    return (current.is_symlink or current.size == size) and abs(current.modified - modified) <= tolerance
