"""A connection to one SQLite file, which follows the file when a repair puts another in its place."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class Damaged(sqlite3.DatabaseError):
    """Damage that SQLite raises no error for by itself."""


class Connection(sqlite3.Connection):
    """A connection that can list the statements of a transaction, so that they can be run on the backup too."""

    statements: list[tuple[str, Any]] | None = None
    """Each with its parameters. They are collected while this is a list."""

    def execute(self, statement: str, parameters: Any = (), /) -> sqlite3.Cursor:
        cursor = super().execute(statement, parameters)
        if self.statements is not None and not statement.startswith("SELECT"):
            self.statements.append((statement, parameters))
        return cursor

    def executemany(self, statement: str, rows: Iterable[Any], /) -> sqlite3.Cursor:
        rows = list(rows)
        cursor = super().executemany(statement, rows)
        if self.statements is not None:
            self.statements += [(statement, row) for row in rows]
        return cursor


class DatabaseFile:
    """Not safe for several threads at once. Its methods block, and raise sqlite3.Error or OSError."""

    def __init__(self, path: Path, timeout: float, pragmas: Sequence[str] = ()) -> None:
        """`timeout` is the number of seconds to wait for another process's lock."""
        self.path = path
        self.connection: Connection | None = None
        self.timeout = timeout
        self._pragmas = pragmas
        self._inode: int | None = None

    def stat(self) -> os.stat_result | None:
        """Return the file's status, or None if it is missing or empty."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return None
        return found if found.st_size else None

    def stamp(self) -> tuple[int, int, int] | None:
        """Return a value that changes when the file is written or replaced."""
        found = self.stat()
        return (found.st_ino, found.st_size, found.st_mtime_ns) if found else None

    def is_open(self) -> bool:
        """Return whether the connection is to the file that is at the path now. A transaction keeps its file."""
        if self.connection is None:
            return False
        return self.connection.in_transaction or ((found := self.stat()) is not None and found.st_ino == self._inode)

    def open(self) -> Connection:
        """Return the connection. The file is created if it is missing."""
        if self.connection and self.is_open():
            return self.connection
        self.close()
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self.path, timeout=self.timeout, isolation_level=None, check_same_thread=False, factory=Connection
        )
        try:
            # Not WAL, which needs shared memory: home folders may be on NFS.
            for pragma in ("journal_mode = TRUNCATE", *self._pragmas):
                connection.execute(f"PRAGMA {pragma}")
            self._inode = self.path.stat().st_ino
        except BaseException:
            connection.close()
            raise
        self.connection = connection
        return connection

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def reader(self) -> contextlib.closing[sqlite3.Connection]:
        """Open a second connection, which has no page in its cache and so reads what is on the disk now."""
        return contextlib.closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", self.timeout, uri=True))

    def verify(self) -> None:
        """Read the whole file, and raise an error if any of it is damaged."""
        with self.reader() as reader:
            reader.execute("BEGIN")
            (verdict,) = reader.execute("PRAGMA integrity_check(1)").fetchone()
            (page_size,) = reader.execute("PRAGMA page_size").fetchone()
            if verdict != "ok":
                raise Damaged(f"it is damaged ({verdict.splitlines()[-1]})")
            if self.path.stat().st_size % page_size:
                raise Damaged("it has been cut short")

    def remove(self) -> None:
        self.close()
        for path in (self.path, journal_of(self.path)):
            path.unlink(missing_ok=True)


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
