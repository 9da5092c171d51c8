"""Rewriting the paths in records, for a folder that has moved."""

import os
import sqlite3
from dataclasses import dataclass

from ..policy.folders import within


@dataclass(frozen=True)
class FolderMove:
    """A folder's old and new paths."""

    old: str
    new: str

    def apply(self, path: str) -> str:
        """Return where a path now is. One that is outside the folder, or has been moved already, stays as it is."""
        is_done = within(self.new, self.old) and within(path, self.new)
        return self.new + path.removeprefix(self.old) if within(path, self.old) and not is_done else path

    def changes(
        self, database: sqlite3.Connection, table: str, column: str, only: str = "1"
    ) -> list[tuple[int, bytes]]:
        """List the id of each row whose path moves, with its new path."""
        old = os.fsencode(self.old)
        query = f"SELECT rowid, {column} FROM {table} WHERE {only} AND ({column} = ? OR {column} > ? AND {column} < ?)"
        rows = database.execute(query, (old, old + b"/", old + b"0")).fetchall()
        return [(row, new) for row, path in rows if (new := os.fsencode(self.apply(os.fsdecode(path)))) != path]

    def refile(self, database: sqlite3.Connection, table: str, column: str, only: str = "1") -> None:
        """Rewrite a column of paths, in the rows that meet the condition `only`. A row replaces one with its key."""
        for row, path in self.changes(database, table, column, only):
            database.execute(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE rowid = ?", (path, row))
