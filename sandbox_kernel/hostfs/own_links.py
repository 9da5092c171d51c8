"""The symlinks in workspaces that are known to be the user's, by their place and their text.

`git checkout`, `rsync` and `ln -sf` make a link anew, and its times then no longer show who made it. But a link with
the same text in the same place leads where the user's own did, so a guest gains nothing by making it.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from .database import Database

_MIGRATIONS = (
    (
        """CREATE TABLE links (
            workspace BLOB NOT NULL, inode TEXT NOT NULL, name BLOB NOT NULL, text BLOB NOT NULL,
            PRIMARY KEY (workspace, inode, name))""",
        "CREATE INDEX links_by_inode ON links (inode, name)",
    ),
)


class OwnLinks(Database):
    """A workspace is known by its inode, so that it may be renamed, and by its path, as its device may be renumbered.

    A link's name is its path from the top of the workspace.
    """

    def __init__(self, state: Path) -> None:
        super().__init__(state / "links.sqlite", _MIGRATIONS)

    def has(self, workspace: str, inode: str, name: str, text: str) -> bool:
        statement = "SELECT 1 FROM links WHERE (workspace = ? OR inode = ?) AND name = ? AND text = ?"
        return bool(self.query(statement, os.fsencode(workspace), inode, os.fsencode(name), os.fsencode(text)))

    def all_in(self, workspace: str, inode: str) -> set[tuple[str, str]]:
        """Return the name and the text of each."""
        rows = self.query(
            "SELECT name, text FROM links WHERE workspace = ? OR inode = ?", os.fsencode(workspace), inode
        )
        return {(os.fsdecode(name), os.fsdecode(text)) for name, text in rows}

    def change(self, workspace: str, inode: str, links: Mapping[str, str | None]) -> None:
        """Record each name's text, or forget the name where that is None."""
        if not links:
            return
        key = os.fsencode(workspace), inode
        with self.changing() as database:
            database.executemany(
                "DELETE FROM links WHERE (workspace = ? OR inode = ?) AND name = ?",
                [(*key, os.fsencode(name)) for name in links],
            )
            database.executemany(
                "INSERT INTO links VALUES (?,?,?,?)",
                [(*key, os.fsencode(name), os.fsencode(text)) for name, text in links.items() if text is not None],
            )
