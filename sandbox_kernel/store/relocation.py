"""Move a folder's records along with the folder when it is renamed or moved.

Kept packages, snapshots, mounts, grants, keys and reviews are stored by path. This module records which folder each
path led to, by its inode and its creation time. Both survive a rename and a reboot, and no guest can choose them. When
a known folder appears at another path, its records are moved to that path.

A move can safely be repeated, and the identities are updated last. So after a crash, the next move finishes it.
"""

import contextlib
import functools
import logging
import os
import secrets
import sqlite3
from collections import deque
from pathlib import PurePosixPath

from ..api.paths import RuntimePaths
from ..hostfs import reviews
from ..hostfs.file_info import birth_time
from .database import Database
from .folder_move import FolderMove
from .saved_policy import key_records
from .snapshots.catalog import Catalog
from .store import Store

_MIGRATIONS = (
    (
        "CREATE TABLE folders (path BLOB PRIMARY KEY, inode TEXT NOT NULL, born REAL NOT NULL)",
        "CREATE INDEX folders_by_inode ON folders (inode)",
    ),
)
_MAX_SEARCHED = 200_000
"""How many folders `search` looks into."""

Identity = tuple[str, float]
"""An inode's number and its creation time. The device's number is left out, since a reboot can change it."""

log = logging.getLogger(__name__)


class KnownFolders(Database):
    """The file folders.sqlite: the identity of the folder at each path. Paths are absolute, with no symlink in them."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "folders.sqlite", _MIGRATIONS)
        self._paths = paths
        self._store = Store(paths)
        self._catalog = Catalog(paths.state)

    def follow(self, folder: str) -> None:
        """Move a folder's records to its path, if it or a folder above it has moved. Call this before reading them."""
        lineage = _identities(folder)
        if self._are_recorded(lineage):
            return
        with self.transaction() as database:
            for path, identity in lineage.items():
                self._vacate(database, path, ())
                for (former,) in self.query("SELECT path FROM folders WHERE inode = ? AND born = ?", *identity):
                    former = os.fsdecode(former)
                    if _identity(former) != identity:
                        self._move(database, former, path)
            _record(database, lineage)

    def follow_symlink(self, path: str) -> None:
        """Move the records of each folder on `path` that has moved and left a symlink, as in a move to another disk."""
        for place in _lineage(path):
            former = os.path.join(os.path.realpath(os.path.dirname(place)), os.path.basename(place))
            if os.path.islink(former) and (known := self._recorded(former)):
                destination = _find(known, os.path.dirname(former), 1) or os.path.realpath(former)
                if not self._recorded(destination):  # or else it is another folder, with records of its own
                    self.move(former, destination)

    def move(self, old: str, new: str) -> None:
        """Give the folder at `new` the records of `old`, whether or not it is the same folder."""
        with self.transaction() as database:
            self._move(database, old, new)
            _record(database, _identities(new))

    def search(self, missing: str, top: str) -> bool:
        """Look below `top` for a folder that has left its path, and follow it. Return True if it was found."""
        if identity := self._recorded(missing):
            nearest = next(str(folder) for folder in PurePosixPath(missing).parents if os.path.isdir(folder))
            for place in dict.fromkeys((nearest, top)):
                if found := _find(identity, place, _MAX_SEARCHED):
                    self.follow(found)
                    return True
        return False

    def _are_recorded(self, lineage: dict[str, Identity]) -> bool:
        placeholders = ",".join("?" * len(lineage))
        rows = self.query(f"SELECT * FROM folders WHERE path IN ({placeholders})", *map(os.fsencode, lineage))
        return {os.fsdecode(path): (inode, born) for path, inode, born in rows} == lineage

    def _recorded(self, path: str) -> Identity | None:
        rows = self.query("SELECT inode, born FROM folders WHERE path = ?", os.fsencode(path))
        return rows[0] if rows else None

    def _vacate(self, database: sqlite3.Connection, path: str, waiting: tuple[str, ...]) -> None:
        """If the folder that had `path` was renamed within its parent, move its records to the new name.

        `waiting` are the paths whose records are about to move here.
        """
        known = self._recorded(path)
        if not known or known == _identity(path):
            return
        renamed = _find(known, os.path.dirname(path), 1)
        if not renamed:
            return
        if renamed in waiting:  # two folders swapped names, so park these records until `follow` fetches them
            renamed = f"{path}-{secrets.token_hex(8)}"
        self._vacate(database, renamed, (*waiting, path))
        self._move(database, path, renamed)

    def _move(self, database: sqlite3.Connection, old: str, new: str) -> None:
        if old == new:
            return
        log.debug("Moving the records of %r to %r", old, new)
        move = FolderMove(old, new)
        with self._store.transaction() as store:
            move.refile(store, "mounts", "target", only="target = source")
            move.refile(store, "mounts", "source")
            move.refile(store, "mounts", "folder")
            move.refile(store, "grants", "folder")
            move.refile(store, "notebooks", "path")
            move.refile(store, "protected", "path")
        self._catalog.refile(move)
        if (keys := key_records(self._paths.state)).path.exists():
            with keys.transaction() as records:
                move.refile(records, "choices", "folder")
                move.refile(records, "files", "folder")
        reviews.follow_move(self._paths, move.apply)
        move.refile(database, "folders", "path")


@functools.lru_cache(8)
def known_folders(paths: RuntimePaths) -> KnownFolders:
    """Return the records of a state folder, over one connection for the whole process."""
    return KnownFolders(paths)


def _identity(path: str) -> Identity | None:
    """Return a folder's identity, or None if it is missing or its file system keeps no creation times."""
    with contextlib.suppress(OSError):
        if born := birth_time(None, path):
            return str(os.lstat(path).st_ino), born
    return None


def _lineage(folder: str) -> list[str]:
    """List a folder and those above it, outermost first."""
    return [*map(str, reversed(PurePosixPath(folder).parents)), folder][1:]


def _identities(folder: str) -> dict[str, Identity]:
    return {path: identity for path in _lineage(folder) if (identity := _identity(path))}


def _record(database: sqlite3.Connection, lineage: dict[str, Identity]) -> None:
    rows = [(os.fsencode(path), *identity) for path, identity in lineage.items()]
    database.executemany("INSERT OR REPLACE INTO folders VALUES (?,?,?)", rows)


def _find(identity: Identity, top: str, max_folders: int) -> str | None:
    """Return the path below `top` of the folder with this identity. Search breadth first, up to `max_folders`."""
    pending = deque([top])
    for _ in range(max_folders):
        if not pending:
            break
        with contextlib.suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if str(entry.inode()) == identity[0] and _identity(entry.path) == identity:
                        return entry.path
                    pending.append(entry.path)
    return None
