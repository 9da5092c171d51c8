"""The volumes that belong to a folder: its kept layers and its caches.

Such a volume is named PREFIX-KIND-FOLDER. KIND is a digest of the profile and the Python that it is for. FOLDER is a
digest of the folder's path, so only that last part changes when the folder moves.
"""

import contextlib
import os
import re
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ...api.paths import digest
from ...hostfs.folders import remove_tree
from ...hostfs.safe_dir import SafeDir
from ...hostfs.transaction import Backup
from ...wire.records import HOME_LINKS
from ..folder_move import FolderMove

LAYER_PREFIX = "kept"
CARRIED = "kept"
"""The purpose under which a volume holds the snapshot that has its files, for an engine that cannot mount."""

_SCAFFOLDING_FILES = re.compile(
    r"env/(pyvenv\.cfg|bin/(python[0-9.]*|pip3?)|lib/python[^/]+/site-packages/~sandbox\.pth)"
    r"|home/\.ipython/profile_default/startup/README"
)
_SCAFFOLDING_FOLDERS = re.compile(r"home|home/\.(ipython|cache|config|local)(/.*)?|(?!home/).*", re.DOTALL)


def name_for(prefix: str, kind: str, folder: str) -> str:
    return f"{prefix}-{kind}-{digest(folder)}"


def is_scaffolding(path: str, kind: str, symlink_target: str = "") -> bool:
    """Return True if every box creates this entry of a layer itself. A folder's content is judged separately."""
    if kind == "folder":
        return bool(_SCAFFOLDING_FOLDERS.fullmatch(path))
    return bool(_SCAFFOLDING_FILES.fullmatch(path)) or symlink_target.startswith(f"{HOME_LINKS}/")


def is_unused(layer: Path) -> bool:
    """Return True if a layer holds nothing but scaffolding. No box may have the layer."""
    try:
        return all(is_scaffolding(*entry) for entry in _entries(str(layer), ""))
    except (OSError, RecursionError):
        return False


def save_home_files(old: Path, new: Path, backup: Backup) -> list[str]:
    """Back up the ordinary files of the `old` layer's home that `new` lacks or changes. Return their paths."""

    def is_skipped(path: str) -> bool:
        return path.partition("/")[0] != "home" or path.startswith("home/.")

    with SafeDir(str(old)) as before, SafeDir(str(new)) as after:
        staying = {path: (entry.size, entry.modified) for path, entry in after.listing(is_skipped)[0].items()}
        files = {path: entry for path, entry in before.listing(is_skipped)[0].items() if entry.is_file}
        lost = [path for path, entry in files.items() if staying.get(path) != (entry.size, entry.modified)]
        for path in lost:
            backup.save(before, path, files[path])
    return [f"~{path.removeprefix('home')}" for path in lost]


def refile(database: sqlite3.Connection, move: FolderMove) -> None:
    """Give a moved folder its volumes. A volume that a deleted folder left at the new path gets another name."""
    for row, folder in move.changes(database, "volumes", "kept_for"):
        owner, name = database.execute("SELECT owner, name FROM volumes WHERE rowid = ?", (row,)).fetchone()
        parts = name.split("-")
        if len(parts) == 3:
            name = name_for(parts[0], parts[1], os.fsdecode(folder))
            displace = "UPDATE volumes SET name = ? WHERE owner = ? AND name = ?"
            database.execute(displace, (f"{name}-{secrets.token_hex(2)}", owner, name))
        database.execute("UPDATE volumes SET name = ?, kept_for = ? WHERE rowid = ?", (name, folder, row))


def move_into(volume: Path, mounted: Path) -> None:
    """Put a volume's files in a folder that a box has mounted, and make that folder the volume's.

    What the volume lacks stays as the box made it. Call `finish_move` if this raises, or is cut short.
    """
    successor = mounted.rename(_successor_of(volume))
    for entry in list(volume.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            (successor / entry.name).rename(mounted.with_name(f"displaced-{secrets.token_hex(4)}"))
        entry.rename(successor / entry.name)
    successor.rename(volume)


def finish_move(volume: Path) -> None:
    """Put back whatever an unfinished `move_into` has taken out of a volume."""
    if (successor := _successor_of(volume)).exists():
        for entry in list(successor.iterdir()):
            if not os.path.lexists(volume / entry.name):
                entry.rename(volume / entry.name)
        remove_tree(successor)


def _successor_of(volume: Path) -> Path:
    return volume.with_suffix(".next")


def _entries(folder: str, prefix: str) -> Iterator[tuple[str, str, str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            path = prefix + entry.name
            if entry.is_symlink():
                yield path, "link", os.readlink(entry.path)
            elif entry.is_dir():
                yield path, "folder", ""
                yield from _entries(entry.path, f"{path}/")
            else:
                yield path, "file", ""
