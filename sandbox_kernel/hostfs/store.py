"""Durable records, in one SQLite file that all users of a state folder share. docs/compatibility.md describes it."""

import contextlib
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..api.places import Places
from ..errors import SandboxError

# The schema's version is the number of steps applied. Released steps are never edited.
_MIGRATIONS = (
    (
        """CREATE TABLE sandboxes (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, owner TEXT NOT NULL,
            gateway TEXT NOT NULL, site TEXT NOT NULL, created REAL NOT NULL,
            UNIQUE (owner, site, name))""",
        """CREATE TABLE visits (
            path BLOB NOT NULL, inode TEXT NOT NULL, sandbox TEXT,
            began REAL NOT NULL, ended REAL, skew REAL NOT NULL)""",
        "CREATE INDEX visits_by_path ON visits (path)",
        "CREATE INDEX visits_by_inode ON visits (inode)",
        "CREATE UNIQUE INDEX visits_by_sandbox ON visits (sandbox, path)",
        "CREATE TABLE protected (path BLOB PRIMARY KEY)",
        """CREATE TABLE mounts (
            folder BLOB NOT NULL, source BLOB NOT NULL, target BLOB NOT NULL, mode TEXT NOT NULL,
            PRIMARY KEY (folder, target))""",
        """CREATE TABLE notebooks (
            path BLOB PRIMARY KEY, kernel TEXT NOT NULL, sandboxed INTEGER NOT NULL, recorded REAL NOT NULL)""",
    ),
)


class Store:
    """Safe to use from any thread."""

    def __init__(self, places: Places) -> None:
        self._path = places.state / "store.sqlite"
        # Only here can a gateway's lock be seen, and so only here can its rows be judged dead.
        self._site = f"{socket.gethostname()}:{places.runtime}"
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._inode = 0

    def add_sandbox(self, id: str, name: str, owner: str, gateway: str) -> bool:
        """False if the name is taken."""
        row = id, name, owner, gateway, self._site, time.time()
        with self.changing() as database:
            return database.execute("INSERT OR IGNORE INTO sandboxes VALUES (?,?,?,?,?,?)", row).rowcount == 1

    def remove_sandbox(self, id: str) -> None:
        """Call it once the guest has gone, since it ends that guest's visits."""
        with self.changing() as database:
            database.execute("DELETE FROM sandboxes WHERE id = ?", (id,))
            database.execute("UPDATE visits SET ended = ?, sandbox = NULL WHERE sandbox = ?", (time.time(), id))

    def sandboxes_here(self) -> dict[str, str]:
        """The gateway of each sandbox on this machine."""
        return dict(self.query("SELECT id, gateway FROM sandboxes WHERE site = ?", self._site))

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
        if version > len(_MIGRATIONS):
            raise SandboxError(
                "store_too_new",
                f"{self._path} was written by a newer sandbox-kernel (format {version}).",
                "Upgrade sandbox-kernel in this environment, or give it its own JUPYTER_SANDBOX_HOME.",
            )
        for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                database.execute(statement)
        database.execute("COMMIT")
