"""A SQLite file that all processes of a state folder share. docs/reference/formats.md describes each file.

A database has a backup, `backups/NAME`, unless it is only a log. These rules keep the two alike:

- A transaction's statements are run on both files, with both locked. The backup is committed second.
- So a database that is newer than its backup was changed by something else: an older release, or damage. It is then
  verified before it is used, and a new backup is made from it.
- A backup that cannot be written is removed, since a wrong backup is worse than none.
- A database that is missing or empty while it has a backup is damaged. It is never replaced with an empty one.
"""

import contextlib
import errno
import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import SandboxError

_LOCK_TIMEOUT = 30
_RESERVE_NAME = "reserve"
_RESERVE_BYTES = 1 << 20

log = logging.getLogger(__name__)


class _DamageFound(sqlite3.DatabaseError):
    """Damage that SQLite raises no error for by itself."""


class Connection(sqlite3.Connection):
    """A connection that can list the statements of a transaction, so that they can be run on the backup too."""

    statements: list[tuple[str, Any]] | None = None
    """The statements that change something, with their parameters. They are collected while this is a list."""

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
    """One file and its connection. It is not thread-safe. Its methods block, and raise sqlite3.Error or OSError."""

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
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status if status.st_size else None

    def stamp(self) -> tuple[int, int, int] | None:
        """Return a value that changes when the file is written or replaced."""
        status = self.stat()
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None

    def is_open(self) -> bool:
        """Return whether the connection is to the file that is at the path now. A transaction keeps its file."""
        if self.connection is None:
            return False
        if self.connection.in_transaction:
            return True
        status = self.stat()
        return status is not None and status.st_ino == self._inode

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
                raise _DamageFound(f"it is damaged ({verdict.splitlines()[-1]})")
            if self.path.stat().st_size % page_size:
                raise _DamageFound("it has been cut short")

    def remove(self) -> None:
        self.close()
        for path in (self.path, journal_of(self.path)):
            path.unlink(missing_ok=True)


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


class DatabaseDamaged(SandboxError):
    """A database is damaged, and `doctor --fix` can repair it."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            "store_failed",
            f"The sandbox store {path} cannot be used: {cause}.",
            "Run `jupyter sandbox doctor --fix` in a terminal to repair it.",
        )


class Database:
    """A database and its backup. It is thread-safe. Its methods block, and raise SandboxError.

    The file is created by the first transaction, and is brought to the latest format when it is opened.
    """

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]], is_log: bool = False) -> None:
        """The format is the number of `migrations` applied, so a released migration must never be edited.

        A log has no backup, and starts empty if its file is removed.
        """
        self.path = path
        self.migrations = migrations
        self.backup_path = None if is_log else path.parent / "backups" / path.name
        self._lock = threading.RLock()
        self._file = DatabaseFile(path, _LOCK_TIMEOUT)
        # The backup is not flushed, since it can be made again from the database after a power cut.
        self._backup = (
            DatabaseFile(self.backup_path, _LOCK_TIMEOUT, ["synchronous = OFF"]) if self.backup_path else None
        )
        self._verified_mtime: int | None = None
        """The file's modification time when it was last verified."""
        self._checked_stamp: tuple[int, int, int] | None = None
        """The file's stamp when the connection was last checked."""
        self._backup_verified_mtime: int | None = None

    def query(self, statement: str, *values: object) -> list[Any]:
        """Return the rows of a SELECT. A database that does not exist yet is empty, and is not created."""
        with self._locked():
            database = self._connection_if_unchanged() or (self._connect() if self._exists() else None)
            return database.execute(statement, values).fetchall() if database else []

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Run one transaction. Use the connection's own `execute` and `executemany`, and no cursor's."""
        with self._locked():
            database = self._connect()
            database.execute("BEGIN IMMEDIATE")
            backup = None
            try:
                with database:
                    backup = self._begin_backup()
                    statements = database.statements = []
                    yield database
                    database.statements = None
                if backup:
                    self._finish_backup(backup, statements)
            finally:
                database.statements = None
                if backup and self._backup and self._backup.connection is backup:
                    backup.rollback()

    def close(self) -> None:
        """Close the connections. A later use opens them again."""
        with self._lock:
            self._file.close()
            if self._backup:
                self._backup.close()

    def set_lock_timeout(self, seconds: float) -> None:
        """Set how long to wait for another process's lock. Call it before the first use."""
        for file in filter(None, (self._file, self._backup)):
            file.timeout = seconds

    def verify(self) -> None:
        """Read the whole database, and raise SandboxError if it is damaged, locked or too new."""
        with self._locked():
            if self._exists():
                self._file.verify()
                self._connect()

    def back_up(self, replace: bool = False) -> None:
        """Make the backup if it is missing, behind or damaged. A database that does not exist is not created."""
        with self._locked():
            if not (self._backup and self._exists()):
                return
            try:
                self._backup.verify()
            except (sqlite3.Error, OSError):
                replace = True
            if replace:
                with self.transaction():
                    self._file.verify()
                    self._drop_backup()
            with self.transaction():
                pass

    def has_dependents(self) -> bool:
        """Return True if files exist that only this database accounts for, so that it must not start empty."""
        return False

    def _query_backup(self, statement: str, *values: object) -> list[Any] | None:
        """Return the backup's rows, or None if there is no backup that can be read."""
        with self._lock, contextlib.suppress(sqlite3.Error, OSError):
            if self._backup and (status := self._backup.stat()):
                if self._backup_verified_mtime != status.st_mtime_ns:
                    self._backup.verify()
                    self._backup_verified_mtime = status.st_mtime_ns
                backup = self._backup.open()
                if format_of(backup) == len(self.migrations):
                    return backup.execute(statement, values).fetchall()
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the thread lock, and turn any failure in the block into a SandboxError."""
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                if self._file.connection and not self._file.connection.in_transaction:
                    self._file.close()
                raise explain(self.path, error) from error

    def _has_existed(self) -> bool:
        return bool(self._backup and self._backup.stat()) or self.has_dependents()

    def _exists(self) -> bool:
        """Return False for a database that was never made. Raise an error for one that has been lost."""
        if self._file.stat():
            return True
        if self._has_existed() and not self._file.stat():  # another process may just have made it
            raise _DamageFound("it is empty" if self.path.exists() else "it is missing")
        return False

    def _connection_if_unchanged(self) -> Connection | None:
        """Return the open connection if the file is as it was at the last check. The guards make many queries."""
        return self._file.connection if self._checked_stamp and self._checked_stamp == self._file.stamp() else None

    def _connect(self) -> Connection:
        """Return the connection, migrated and verified as needed. The file is created if it never existed."""
        stamp = self._file.stamp()
        if not self._file.is_open():
            self._exists()
            try:
                self._migrate(self._file.open())
            except BaseException:
                self._file.close()
                raise
        database = self._file.connection
        assert database
        if self._backup and not database.in_transaction and self._is_newer_than_backup():
            modified = self.path.stat().st_mtime_ns
            if modified != self._verified_mtime:
                self._file.verify()
                self._verified_mtime = modified
        if not database.in_transaction:
            self._checked_stamp = stamp
        return database

    def _migrate(self, database: sqlite3.Connection) -> None:
        """Bring the file to the latest format. A file that has it is only read, so this works on a full disk."""
        if format_of(database) < len(self.migrations):
            with database:
                database.execute("BEGIN IMMEDIATE")
                if not format_of(database) and self._has_existed():
                    raise _DamageFound("it has no tables")
                migrate(database, self.migrations)
        if (version := format_of(database)) > len(self.migrations):
            raise SandboxError(
                "store_too_new",
                f"{self.path} was written by a newer sandbox-kernel (format {version}).",
                "Upgrade sandbox-kernel in this environment, or give it its own JUPYTER_SANDBOX_HOME.",
            )

    def _is_newer_than_backup(self) -> bool:
        modified = self.path.stat().st_mtime_ns
        try:
            backup = self._backup and self._backup.stat()
        except OSError:
            return True
        return not backup or modified > backup.st_mtime_ns

    def _begin_backup(self) -> Connection | None:
        """Start a transaction on the backup, after remaking it if it is stale. Return None if that fails.

        The caller holds the database's write lock.
        """
        if not self._backup:
            return None
        with contextlib.suppress(sqlite3.Error, OSError):
            if self._backup.stat():
                backup = self._backup.open()
                backup.execute("BEGIN IMMEDIATE")
                if not self._is_newer_than_backup() and format_of(backup) == len(self.migrations):
                    return backup
                backup.rollback()
        self._file.verify()
        self._drop_backup()
        try:
            backup = self._backup.open()
            with self._file.reader() as reader:
                reader.backup(backup)
            backup.execute("BEGIN IMMEDIATE")
        except (sqlite3.Error, OSError) as error:
            log.debug("Could not back up %s: %s", self.path, error)
            self._drop_backup()
            return None
        return backup

    def _finish_backup(self, backup: Connection, statements: list[tuple[str, Any]]) -> None:
        if not (self._backup and self._backup.connection is backup):
            return
        try:
            for statement, parameters in statements:
                backup.execute(statement, parameters).fetchall()
            backup.commit()
        except sqlite3.Error as error:
            log.debug("Could not update the backup of %s: %s", self.path, error)
            self._drop_backup()

    def _drop_backup(self) -> None:
        if self._backup:
            with contextlib.suppress(OSError):
                self._backup.remove()


def migrate(database: sqlite3.Connection, migrations: Sequence[Sequence[str]]) -> None:
    """Apply the migrations that the database has not had yet."""
    done = format_of(database)
    for number, statements in enumerate(migrations[done:], done + 1):
        for statement in (*statements, f"PRAGMA user_version = {number}"):
            database.execute(statement)


def reserve_space(state: Path) -> None:
    """Reserve a little disk space. It is freed when the disk is full, because deleting a volume needs a write."""
    with contextlib.suppress(OSError):
        if not (state / _RESERVE_NAME).exists() and shutil.disk_usage(state).free > 8 * _RESERVE_BYTES:
            (state / _RESERVE_NAME).write_bytes(os.urandom(_RESERVE_BYTES))  # zeros might be compressed


def explain(path: Path, error: sqlite3.Error | OSError) -> SandboxError:
    """Turn a failure to use a database into an error that names the cause and the fix."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    cause = str(error)
    if code == sqlite3.SQLITE_BUSY:
        hint = "Close the program that has it open, such as a `sqlite3` shell, and try again."
    elif code == sqlite3.SQLITE_FULL or _is_full(path.parent, error, code):
        with contextlib.suppress(OSError):
            (path.parent / _RESERVE_NAME).unlink()
        cause = "its disk is full"
        hint = "Free some space there, for example with `jupyter sandbox prune`, and try again."
    elif isinstance(error, _DamageFound) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DatabaseDamaged(path, error)
    else:
        hint = "Check its permissions and its disk, or run `jupyter sandbox doctor --fix` in a terminal."
    return SandboxError("store_failed", f"The sandbox store {path} cannot be used: {cause}.", hint)


def _is_full(folder: Path, error: sqlite3.Error | OSError, code: int) -> bool:
    """Return whether a lack of space is the cause. SQLite does not say so when it cannot create its journal."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    if code not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
        return False
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    return not disk.f_bavail or (disk.f_files > 0 and not disk.f_favail)
