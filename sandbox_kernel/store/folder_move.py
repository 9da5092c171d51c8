"""Rewrite the paths in stored records after a folder has moved."""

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
        """Return the new path for `path`. A path outside the folder, or one that is already new, stays as it is."""
        is_already_new = within(self.new, self.old) and within(path, self.new)
        if is_already_new or not within(path, self.old):
            return path
        return self.new + path.removeprefix(self.old)

    def changes(
        self, database: sqlite3.Connection, table: str, column: str, only: str = "1"
    ) -> list[tuple[int, bytes]]:
        """List the id of each row whose path moves, with its new path."""
        old = os.fsencode(self.old)
        query = f"SELECT rowid, {column} FROM {table} WHERE {only} AND ({column} = ? OR {column} > ? AND {column} < ?)"
        rows = database.execute(query, (old, old + b"/", old + b"0")).fetchall()
        return [(row, new) for row, path in rows if (new := os.fsencode(self.apply(os.fsdecode(path)))) != path]

    def refile(self, database: sqlite3.Connection, table: str, column: str, only: str = "1") -> None:
        """Rewrite a column of paths in the rows that meet `only`. A rewritten row replaces any with the same key."""
        for row, path in self.changes(database, table, column, only):
            database.execute(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE rowid = ?", (path, row))
