"""The records of where guests have been able to write, and when. `hostfs.write_history` says what they are for.

Each row of the table `visits` is one write window.
"""

import contextlib
import functools
import itertools
import math
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..hostfs.write_history import Inode, WriteWindow, inode_key, inode_of
from ..policy.folders import within
from .store import Store

_GUARD_LOCK_TIMEOUT = 0.5
"""In seconds. It is short, because Jupyter's event loop waits for each query."""
_BACKOFF_FACTOR = 10
"""After a failure, the store is left alone for this many times as long as the failure took, or until it changes."""
_MAX_WINDOWS = 500
_CLOCK_TOLERANCE = 0.05
ANY_FOLDER = b""
"""The path of a window that stands for all the windows that a repair could not read."""
_RECORDS_LOST = "The records of which folders sandboxes had were lost before a repair."


class GuestWriteHistory:
    """The write windows in a store. See `hostfs.write_history.WriteHistory` for the contract."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.own_links = store.own_links
        self.never_shared = {str(store.path.parent), os.path.realpath(os.path.expanduser("~"))}

    def begin(self, sandbox: str, folders: Iterable[str], protected: Iterable[str]) -> None:
        """Open a window on each folder before a guest can write there. `Store.remove_sandbox` closes them."""
        now = time.time()
        rows = [(os.fsencode(path), inode_key(inode_of(os.stat(path))), sandbox, now, _skew(path)) for path in folders]
        if rows:
            with self._store.transaction() as database:
                for row in rows:
                    database.execute("INSERT OR IGNORE INTO visits VALUES (?,?,?,?,NULL,?)", row)
                    _merge_old_windows(database, *row[:2])
                database.executemany("INSERT OR IGNORE INTO protected VALUES (?)", zip(map(os.fsencode, protected)))

    @contextlib.contextmanager
    def writing_for_a_guest(self, folder: str) -> Iterator[None]:
        """Hold a window open on `folder`, so that what the host writes there counts as a guest's work."""
        writer = f"apply-{secrets.token_hex(4)}"
        self.begin(writer, [folder], [])
        try:
            time.sleep(_CLOCK_TOLERANCE)  # files are stamped by a clock that lags a little
            yield
        finally:
            self._store.remove_sandbox(writer)

    def windows(self, folder: str, inode: Inode) -> list[WriteWindow]:
        """Return the windows of exactly this folder. It matches by its inode too, so a rename changes nothing."""
        statement = "SELECT path, began, ended, skew FROM visits WHERE path IN (?, ?) OR inode = ?"
        rows = self._store.query(statement, os.fsencode(folder), ANY_FOLDER, inode_key(inode))
        return [
            WriteWindow(began + min(skew, 0), (ended or math.inf) + max(skew, 0), "" if path else _RECORDS_LOST)
            for path, began, ended, skew in rows
            if path or self.could_be_a_workspace(folder)
        ]

    def could_be_a_workspace(self, folder: str) -> bool:
        return not any(within(path, folder) for path in self.never_shared) and os.access(folder, os.W_OK)

    def windows_around(self, path: str) -> dict[str, list[WriteWindow]]:
        """Return the windows of each folder above `path` that has any."""
        found = {}
        for folder in _parents(path):
            with contextlib.suppress(OSError):
                if windows := self.windows(folder, inode_of(os.stat(folder))):
                    found[folder] = windows
        return found

    def folders(self) -> set[str]:
        """Return every folder that a guest could ever write."""
        return {os.fsdecode(path) for (path,) in self._store.query("SELECT DISTINCT path FROM visits")}

    def latest_within(self, top: str) -> str | None:
        """Return the folder at or below `top` that a guest was given most recently, if there is a recent one."""
        rows = self._store.query("SELECT path FROM visits WHERE path != ? ORDER BY rowid DESC LIMIT 100", ANY_FOLDER)
        folders = (os.fsdecode(path) for (path,) in rows)
        return next(
            (folder for folder in folders if within(folder, os.path.realpath(top)) and os.path.isdir(folder)), None
        )

    def folder_holding(self, *paths: str) -> str | None:
        """Return the outermost folder above any of `paths` that a guest could ever write."""
        return self._outermost("visits", (folder for path in paths for folder in _parents(path)))

    def protected_holding(self, path: str) -> str | None:
        """Return the file or folder, at or above `path`, that guests were kept from writing."""
        return self._outermost("protected", (str(PurePosixPath(path)), *_parents(path)))

    def _outermost(self, table: str, paths: Iterable[str]) -> str | None:
        keys = [os.fsencode(path) for path in paths]
        rows = self._store.query(
            f"SELECT DISTINCT path FROM {table} WHERE path IN ({','.join('?' * len(keys))})", *keys
        )
        return min((os.fsdecode(path) for (path,) in rows), default=None)


@functools.lru_cache(1024)
def _parents(path: str) -> tuple[str, ...]:
    return tuple(map(str, PurePosixPath(path).parents))


def _skew(folder: str) -> float:
    """Return how many seconds the folder's clock is ahead of ours, as a file server's can be."""
    with contextlib.suppress(OSError):
        before = os.stat(folder)
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
        skew = os.stat(folder).st_ctime - time.time()
        if abs(skew) > _CLOCK_TOLERANCE:
            return skew
    return 0.0


def _merge_old_windows(database: sqlite3.Connection, path: bytes, inode: str) -> None:
    """If a folder has too many windows, merge the two closest. That can only make more files suspect."""
    past = "SELECT rowid, began, ended FROM visits WHERE path = ? AND inode = ? AND ended NOT NULL ORDER BY began"
    rows = database.execute(past, (path, inode)).fetchall()
    if len(rows) > _MAX_WINDOWS:
        first, second = min(itertools.pairwise(rows), key=lambda pair: pair[1][1] - pair[0][2])
        database.execute("UPDATE visits SET ended = ? WHERE rowid = ?", (max(first[2], second[2]), first[0]))
        database.execute("DELETE FROM visits WHERE rowid = ?", (second[0],))


class StoreUnreadable(SandboxError):
    """Neither the store nor its backup can be read."""


class GuardStore(Store):
    """A store that reads its backup while it cannot be read itself, and never waits long for a lock."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths)
        self.set_lock_timeout(_GUARD_LOCK_TIMEOUT)
        self.own_links.set_lock_timeout(_GUARD_LOCK_TIMEOUT)
        self.trouble: SandboxError | None = None
        """Why the last query of the store itself failed."""
        self._retry_at = 0.0
        self._failed_stamp: object = None

    def query(self, statement: str, *values: object) -> list[Any]:
        began = time.monotonic()
        trouble = self.trouble
        if trouble is None or began >= self._retry_at or self._stamp() != self._failed_stamp:
            try:
                rows = super().query(statement, *values)
            except SandboxError as error:
                trouble = self.trouble = error
                self._failed_stamp = self._stamp()
                self._retry_at = began + _BACKOFF_FACTOR * (time.monotonic() - began)
            else:
                self.trouble = None
                return rows
        # A newer release may not have kept the backup up to date.
        saved = None if trouble.reason == "store_too_new" else self._query_backup(statement, *values)
        if saved is None:
            raise StoreUnreadable(trouble.reason, trouble.message, trouble.hint)
        return saved

    def _stamp(self) -> object:
        with contextlib.suppress(OSError):
            return self._file.stamp()
        return None


class GuardWriteHistory(GuestWriteHistory):
    """A history that assumes the worst while no record can be read: a guest may have written anywhere, at any time."""

    def windows(self, folder: str, inode: Inode) -> list[WriteWindow]:
        try:
            return super().windows(folder, inode)
        except StoreUnreadable as error:
            return [WriteWindow(0, math.inf, assumed_because=str(error))] if self.could_be_a_workspace(folder) else []

    def folders(self) -> set[str]:
        try:
            return super().folders()
        except StoreUnreadable:
            return {""}
