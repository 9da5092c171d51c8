"""The log of sandboxes' network connections.

It is not part of store.sqlite, because Jupyter waits for that database each time that it opens a file.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import msgspec

from ..api.network import LogEntry
from ..api.paths import RuntimePaths
from .database import Database

MAX_ROWS = 200_000

_MIGRATIONS = (
    (
        """CREATE TABLE entries (
            sandbox TEXT NOT NULL, number INTEGER NOT NULL, name TEXT NOT NULL, kernel TEXT, folder BLOB NOT NULL,
            entry TEXT NOT NULL, UNIQUE (sandbox, number))""",
        "CREATE INDEX entries_by_folder ON entries (folder)",
    ),
)


class NetLog(Database):
    """The file network.sqlite, which keeps the latest MAX_ROWS entries. Queries return the oldest entry first."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "network.sqlite", _MIGRATIONS, is_log=True)

    def write(self, names: tuple[str, str, str | None], folder: str, entries: Mapping[int, LogEntry]) -> None:
        """Add a sandbox's entries by their numbers. An entry replaces the earlier one with the same number.

        `names` are the sandbox's id, its name and its kernel's id.
        """
        rows = [
            (number, *names, os.fsencode(folder), msgspec.json.encode(entry).decode())
            for number, entry in entries.items()
        ]
        with self.transaction() as database:
            database.executemany(
                "INSERT INTO entries (number, sandbox, name, kernel, folder, entry) VALUES (?,?,?,?,?,?) "
                "ON CONFLICT (sandbox, number) DO UPDATE SET entry = excluded.entry",
                rows,
            )
            database.execute("DELETE FROM entries WHERE rowid <= (SELECT max(rowid) FROM entries) - ?", (MAX_ROWS,))

    def latest_id(self, reference: str) -> str | None:
        """Return the id of the last sandbox that had this name, id or kernel id."""
        statement = "SELECT sandbox FROM entries WHERE ? IN (sandbox, name, kernel) ORDER BY rowid DESC LIMIT 1"
        return next((id for (id,) in self.query(statement, reference)), None)

    def of_sandbox(self, id: str, limit: int) -> list[LogEntry]:
        """Return the latest entries of one sandbox."""
        return self._last("sandbox", id, limit)

    def of_folder(self, path: str, limit: int) -> list[LogEntry]:
        """Return the latest entries of the nearest workspace at or above `path` that has any."""
        folders = (PurePosixPath(path), *PurePosixPath(path).parents)
        return next(filter(None, (self._last("folder", os.fsencode(folder), limit) for folder in folders)), [])

    def _last(self, column: str, value: object, limit: int) -> list[LogEntry]:
        rows: Sequence[tuple[str]] = self.query(
            f"SELECT entry FROM entries WHERE {column} = ? ORDER BY rowid DESC LIMIT ?", value, limit
        )
        return [msgspec.json.decode(entry, type=LogEntry) for (entry,) in reversed(rows)]
