"""The main database, with the records of sandboxes, folders and notebooks, and the database of trusted symlinks."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from ..api.paths import RuntimePaths
from .database import Database

_SYMLINK_MIGRATIONS = (
    (
        """CREATE TABLE links (
            workspace BLOB NOT NULL, inode TEXT NOT NULL, name BLOB NOT NULL, text BLOB NOT NULL,
            PRIMARY KEY (workspace, inode, name))""",
        "CREATE INDEX links_by_inode ON links (inode, name)",
    ),
)


class TrustedSymlinks(Database):
    """The file links.sqlite, which implements `hostfs.write_history.SymlinkRecords`.

    A workspace matches by its inode, so that it can be renamed, or by its path, since its device can be renumbered.
    """

    def __init__(self, state: Path) -> None:
        super().__init__(state / "links.sqlite", _SYMLINK_MIGRATIONS)

    def has(self, workspace: str, inode: str, name: str, text: str) -> bool:
        statement = "SELECT 1 FROM links WHERE (workspace = ? OR inode = ?) AND name = ? AND text = ?"
        return bool(self.query(statement, os.fsencode(workspace), inode, os.fsencode(name), os.fsencode(text)))

    def all_in(self, workspace: str, inode: str) -> set[tuple[str, str]]:
        rows = self.query(
            "SELECT name, text FROM links WHERE workspace = ? OR inode = ?", os.fsencode(workspace), inode
        )
        return {(os.fsdecode(name), os.fsdecode(text)) for name, text in rows}

    def change(self, workspace: str, inode: str, links: Mapping[str, str | None]) -> None:
        if not links:
            return
        key = os.fsencode(workspace), inode
        with self.transaction() as database:
            database.executemany(
                "DELETE FROM links WHERE (workspace = ? OR inode = ?) AND name = ?",
                [(*key, os.fsencode(name)) for name in links],
            )
            database.executemany(
                "INSERT INTO links VALUES (?,?,?,?)",
                [(*key, os.fsencode(name), os.fsencode(text)) for name, text in links.items() if text is not None],
            )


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
        """CREATE TABLE grants (
            folder BLOB NOT NULL, profile TEXT NOT NULL, rule TEXT NOT NULL, PRIMARY KEY (folder, profile, rule))""",
        """CREATE TABLE restrictions (
            kernel TEXT PRIMARY KEY, locked INTEGER NOT NULL, revoked TEXT NOT NULL, changed REAL NOT NULL)""",
    ),
)


class Store(Database):
    """The file store.sqlite. This class handles its `sandboxes` table, and other modules handle the rest."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "store.sqlite", _MIGRATIONS)
        self._site = paths.site
        self.own_links = TrustedSymlinks(paths.state)
        """The user's symlinks. They have a file of their own, but are needed wherever the write windows are."""
        self.unremoved: set[str] = set()
        """Sandboxes that have ended, but whose records could not be removed. The gateway tries again."""

    def has_dependents(self) -> bool:
        """Return True if a sandbox has run here. An empty store would trust its symlinks and notebooks."""
        return (self.path.parent / "layers").exists()

    def add_sandbox(self, id: str, name: str, owner: str, gateway: str) -> bool:
        """Record a sandbox, or return False if its name is taken. A warm box's row with that id becomes its row."""
        row = id, name, owner, gateway, self._site, time.time()
        with self.transaction() as database:
            existing = database.execute("SELECT name, owner, gateway FROM sandboxes WHERE id = ?", (id,)).fetchone()
            if existing == (name, owner, gateway):
                return True  # with nothing to write, there is no wait for the disk
            claim = "UPDATE OR IGNORE sandboxes SET name = ?, owner = ? WHERE id = ? AND gateway = ?"
            return bool(
                database.execute(claim, (name, owner, id, gateway)).rowcount
                or database.execute("INSERT OR IGNORE INTO sandboxes VALUES (?,?,?,?,?,?)", row).rowcount
            )

    def remove_sandbox(self, id: str) -> None:
        """Delete a sandbox's row and close its write windows. Call this only once its guest has stopped."""
        with self.transaction() as database:
            database.execute("DELETE FROM sandboxes WHERE id = ?", (id,))
            database.execute("UPDATE visits SET ended = ?, sandbox = NULL WHERE sandbox = ?", (time.time(), id))

    def sandboxes_of(self, gateway: str) -> list[str]:
        """Return the ids of a gateway's sandboxes."""
        return [id for (id,) in self.query("SELECT id FROM sandboxes WHERE gateway = ?", gateway)]

    def sandboxes_here(self) -> dict[str, str]:
        """Return the gateway of each sandbox on this machine, by the sandbox's id."""
        return dict(self.query("SELECT id, gateway FROM sandboxes WHERE site = ?", self._site))
