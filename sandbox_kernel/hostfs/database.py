"""One SQLite file that all users of a state folder share. docs/compatibility.md describes each."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import SandboxError


class Database:
    """Safe to use from any thread. Its methods block."""

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]]) -> None:
        """The format is the number of `migrations` applied. Released ones are never edited."""
        self._path, self._migrations = path, migrations
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._inode = 0

    def query(self, statement: str, *values: object) -> list[Any]:
        """A store that does not exist yet is empty, and is not created."""
        with self._using():
            return self._connect().execute(statement, values).fetchall() if self._current_inode() else []

    @contextlib.contextmanager
    def changing(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        with self._using(), self._connect() as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise SandboxError(
                "store_failed",
                f"The sandbox store {self._path} cannot be used: {error}.",
                "Check the disk's free space and permissions. If the file is damaged, move it away.",
            ) from error

    def _current_inode(self) -> int:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return 0

    def _connect(self) -> sqlite3.Connection:
        if self._database and self._inode != self._current_inode():  # it was moved away
            self._database.close()
            self._database = None
        if self._database is None:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            database = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            try:
                # Not WAL, which needs shared memory: home folders may be on NFS.
                database.execute("PRAGMA journal_mode = TRUNCATE")
                self._migrate(database)
            except BaseException:
                database.close()
                raise
            self._database, self._inode = database, self._current_inode()
        return self._database

    def _migrate(self, database: sqlite3.Connection) -> None:
        database.execute("BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > len(self._migrations):
            raise SandboxError(
                "store_too_new",
                f"{self._path} was written by a newer sandbox-kernel (format {version}).",
                "Upgrade sandbox-kernel in this environment, or give it its own JUPYTER_SANDBOX_HOME.",
            )
        for number, statements in enumerate(self._migrations[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                database.execute(statement)
        database.execute("COMMIT")
