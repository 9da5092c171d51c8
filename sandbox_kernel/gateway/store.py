"""Durable records, in one SQLite file that all gateways of a state folder share. docs/compatibility.md describes it."""

import asyncio
import os
import socket
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..api.places import Places
from ..errors import SandboxError

T = TypeVar("T")

# The schema's version is the number of steps applied. Released steps are never edited.
_MIGRATIONS = (
    (
        """CREATE TABLE sandboxes (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, owner TEXT NOT NULL,
            gateway TEXT NOT NULL, site TEXT NOT NULL, created REAL NOT NULL,
            UNIQUE (owner, site, name))""",
        "CREATE TABLE workspaces (path BLOB PRIMARY KEY, owner TEXT NOT NULL, since REAL NOT NULL)",
    ),
)


class Store:
    """Its one thread does all the waiting for the disk."""

    def __init__(self, places: Places) -> None:
        self._path = places.state / "store.sqlite"
        # Only here can a gateway's lock be seen, and so only here can its rows be judged dead.
        self._site = f"{socket.gethostname()}:{places.runtime}"
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: sqlite3.Connection | None = None

    async def add_sandbox(self, id: str, name: str, owner: str, gateway: str) -> bool:
        """False if the name is taken."""
        row = id, name, owner, gateway, self._site, time.time()
        return await self._run(
            lambda db: db.execute("INSERT OR IGNORE INTO sandboxes VALUES (?,?,?,?,?,?)", row).rowcount == 1
        )

    async def remove_sandbox(self, id: str) -> None:
        await self._query("DELETE FROM sandboxes WHERE id = ?", id)

    async def sandboxes_here(self) -> dict[str, str]:
        """The gateway of each sandbox on this machine."""
        return dict(await self._query("SELECT id, gateway FROM sandboxes WHERE site = ?", self._site))

    async def mark_workspace(self, path: str, owner: str) -> None:
        """Remember, before any guest runs there, that what is in this folder may be a guest's work."""
        await self._query("INSERT OR IGNORE INTO workspaces VALUES (?,?,?)", os.fsencode(path), owner, time.time())

    async def workspaces(self) -> dict[str, float]:
        """Each folder that a guest could ever write, and since when."""
        return {os.fsdecode(path): since for path, since in await self._query("SELECT path, since FROM workspaces")}

    async def _query(self, statement: str, *values: object) -> list[Any]:
        return await self._run(lambda db: db.execute(statement, values).fetchall())

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self._connect()))
        except sqlite3.Error as error:
            raise SandboxError(
                "store_failed",
                f"The sandbox store {self._path} cannot be used: {error}.",
                "Check the disk's free space and permissions. If the file is damaged, move it away.",
            ) from error

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            database = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            try:
                # Not WAL, which needs shared memory: home folders may be on NFS.
                database.execute("PRAGMA journal_mode = TRUNCATE")
                self._migrate(database)
            except BaseException:
                database.close()
                raise
            self._database = database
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
