"""The records of snapshots and volumes, and of which sandbox uses which."""

import os
import sqlite3
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ...errors import SandboxError, suggest
from ...text import printable, quoted
from ..database import Database
from ..folder_move import FolderMove
from . import kept

_MIGRATIONS = (
    (
        """CREATE TABLE snapshots (
            id TEXT PRIMARY KEY, name TEXT, owner TEXT NOT NULL, folder BLOB NOT NULL, agent TEXT,
            added INTEGER NOT NULL, about TEXT NOT NULL, UNIQUE (owner, folder, name))""",
        """CREATE TABLE volumes (
            name TEXT NOT NULL, owner TEXT NOT NULL, place TEXT NOT NULL UNIQUE, capacity INTEGER,
            created REAL NOT NULL, kept_for BLOB, released REAL, PRIMARY KEY (owner, name))""",
        """CREATE TABLE uses (
            thing TEXT NOT NULL, sandbox TEXT NOT NULL, name TEXT NOT NULL, purpose TEXT NOT NULL,
            writes INTEGER NOT NULL, PRIMARY KEY (sandbox, purpose, thing))""",
        "CREATE TABLE loose (place TEXT PRIMARY KEY)",
    ),
)

_Text = Annotated[str, Meta(max_length=500)]
_Count = Annotated[int, Meta(ge=0, le=1 << 60)]


class SnapshotMetadata(Struct, kw_only=True):
    """The description of a snapshot. It is stored as JSON in the catalog and in archives, so it is a stored format."""

    layer: _Text
    """The digest of the layer's manifest."""
    workspace: _Text | None = None
    """The digest of the workspace's manifest, if the workspace was saved."""
    created: Annotated[float, Meta(ge=0, le=1e11)]
    source: _Text
    """The name of the sandbox that it was saved from."""
    size: _Count
    files: _Count
    image: _Text
    base_image: _Text
    """The image before any system packages were installed. Without those, it equals `image`."""
    python: _Text
    machine: _Text
    packages: dict[_Text, _Text] = {}
    """The host's packages and their versions, if the sandbox ran on the host's environment."""
    variables: list[_Text] | None = None
    unsaved: dict[_Text, _Text] = {}
    locked: bool = False


class SnapshotRecord(NamedTuple):
    id: str
    name: str | None
    """A snapshot with no name lasts only while a sandbox uses it."""
    owner: str
    folder: str
    """The workspace that the snapshot belongs to, or "" for none."""
    agent: str | None
    added: int
    """The bytes of its contents that no older snapshot has."""
    about: SnapshotMetadata

    @property
    def label(self) -> str:
        return f"The snapshot {quoted(self.name)}" if self.name else "The saved state"

    @property
    def manifests(self) -> list[str]:
        return [self.about.layer, *filter(None, [self.about.workspace])]


class VolumeRecord(NamedTuple):
    name: str
    owner: str
    place: str
    """The name of its folder."""
    capacity: int | None
    created: float
    kept_for: str | None
    """The workspace that the volume belongs to, if it holds a kept layer or a cache."""


class StorageUse(NamedTuple):
    """A record that a sandbox uses a snapshot or a volume, which keeps that from being deleted."""

    thing: str
    """A snapshot's id, or a volume's place."""
    sandbox: str
    name: str
    """The sandbox's name, for messages."""
    purpose: str
    writes: bool = False


class Catalog(Database):
    """The file catalog.sqlite. A `where` argument is an SQL condition, and `values` are its parameters."""

    def __init__(self, state: Path) -> None:
        super().__init__(state / "catalog.sqlite", _MIGRATIONS)

    def has_dependents(self) -> bool:
        """Return True if any volume or snapshot is on the disk. An empty catalog would have them deleted as unused."""
        return any(next(self.path.parent.glob(pattern), None) for pattern in ("volumes/*", "snapshots/manifests/*"))

    def snapshots(self, where: str = "1", *values: object) -> list[SnapshotRecord]:
        """Return the matching snapshots, oldest first."""
        return list(map(_record, self.query(f"SELECT * FROM snapshots WHERE {where} ORDER BY rowid", *values)))

    def volumes(self, where: str = "1", *values: object) -> list[VolumeRecord]:
        rows = self.query(f"SELECT {', '.join(VolumeRecord._fields)} FROM volumes WHERE {where} ORDER BY name", *values)
        return [VolumeRecord._make((*row[:-1], row[-1] and os.fsdecode(row[-1]))) for row in rows]

    def uses(self, where: str = "1", *values: object) -> list[StorageUse]:
        return [StorageUse(*row) for row in self.query(f"SELECT * FROM uses WHERE {where}", *values)]

    def added(self, folder: str | None = None) -> int:
        """Return the bytes that a folder's snapshots take in the store, or that all snapshots take."""
        statement = "SELECT total(added) FROM snapshots WHERE folder IS coalesce(?, folder)"
        return int(sum(total for (total,) in self.query(statement, None if folder is None else os.fsencode(folder))))

    def check_name(self, owner: str, folder: str, name: str | None) -> None:
        """Raise SandboxError if the folder has a snapshot with this name."""
        if self.snapshots("owner = ? AND folder = ? AND name = ?", owner, os.fsencode(folder), name):
            hint = "Snapshots never change. Pick another name, or delete that one first."
            raise SandboxError("name_taken", f"There is a snapshot named {quoted(str(name))} already.", hint)

    def add(self, record: SnapshotRecord, use: StorageUse | None) -> None:
        """Record a new snapshot, and in the same transaction its first use."""
        row = *record[:3], os.fsencode(record.folder), *record[4:6], msgspec.json.encode(record.about).decode()
        with self.transaction() as database:
            self.check_name(record.owner, record.folder, record.name)
            database.execute("INSERT INTO snapshots VALUES (?,?,?,?,?,?,?)", row)
            if use:
                add_use(database, use._replace(thing=record.id))

    def hold(self, record: SnapshotRecord, use: StorageUse) -> None:
        """Record a use of a snapshot. Raise SandboxError if it was deleted since `record` was read."""
        with self.transaction() as database:
            if not self.snapshots("id = ? AND name IS ?", record.id, record.name):
                raise SandboxError("no_snapshot", f"{record.label} has just been deleted.", "Pick another.")
            add_use(database, use._replace(thing=record.id))

    def add_use(self, use: StorageUse) -> None:
        with self.transaction() as database:
            add_use(database, use)

    def release(self, sandbox: str, purpose: str | None = None, thing: str | None = None) -> bool:
        """End a sandbox's matching uses, and return True if there were any. None matches any purpose or thing."""
        where = "sandbox = ? AND purpose IS coalesce(?, purpose) AND thing IS coalesce(?, thing)"
        if not self.uses(where, sandbox, purpose, thing):
            return False
        with self.transaction() as database:
            marking = f"UPDATE volumes SET released = ? WHERE place IN (SELECT thing FROM uses WHERE {where})"
            database.execute(marking, (time.time(), sandbox, purpose, thing))
            database.execute(f"DELETE FROM uses WHERE {where}", (sandbox, purpose, thing))
        return True

    def remove_name(self, record: SnapshotRecord) -> None:
        """Remove an unused snapshot's name, so that the next garbage collection deletes the snapshot."""
        with self.transaction() as database:
            self.refuse_if_used(record.id, record.label)
            database.execute("UPDATE snapshots SET name = NULL WHERE id = ?", (record.id,))

    def refile(self, move: FolderMove) -> None:
        """Give a moved folder its snapshots and volumes. On a clash of names, the snapshot there gets its id added."""
        displace = """UPDATE snapshots SET name = name || '-' || id
            WHERE folder = ? AND (owner, name) = (SELECT owner, name FROM snapshots WHERE rowid = ?)"""
        with self.transaction() as database:
            for row, folder in move.changes(database, "snapshots", "folder"):
                database.execute(displace, (folder, row))
                database.execute("UPDATE snapshots SET folder = ? WHERE rowid = ?", (folder, row))
            kept.refile(database, move)

    def carried_by(self, volume: VolumeRecord) -> SnapshotRecord | None:
        """Return the snapshot that holds a kept layer's files, if it is for an engine that cannot mount."""
        found = self.snapshots("id IN (SELECT thing FROM uses WHERE sandbox = ?)", volume.place)
        return found[-1] if found else None

    def refuse_if_used(self, thing: str, label: str) -> None:
        if names := sorted({use.name for use in self.uses("thing = ?", thing)}):
            message = printable(f"{label} is in use by {', '.join(names[:10])}.")
            raise SandboxError("in_use", message, "Destroy those sandboxes or shut their kernels down, and try again.")


def add_use(database: sqlite3.Connection, use: StorageUse) -> None:
    database.execute("INSERT OR REPLACE INTO uses VALUES (?,?,?,?,?)", use)


def find_snapshot(records: list[SnapshotRecord], reference: str, folder: str | None) -> SnapshotRecord:
    """Return the snapshot with this id or name. A name matches the snapshots of `folder` before any others."""
    named = [record for record in records if record.name == reference]
    by_id = [record for record in records if record.id == reference]
    found = by_id or [record for record in named if record.folder == folder] or named
    if not found:
        names = {record.name or "" for record in records}
        hint = suggest(reference, names) if names else "Make one with `snapshot save`."
        raise SandboxError("no_snapshot", f"There is no snapshot {quoted(reference)}.", hint)
    if len(found) > 1:
        choices = ", ".join(f"{record.id} (of {record.folder or 'no folder'})" for record in found[:10])
        message = f"{len(found)} workspaces have a snapshot named {quoted(reference)}."
        raise SandboxError("bad_request", message, printable(f"Give its id: {choices}."))
    return found[0]


def _record(row: tuple[Any, ...]) -> SnapshotRecord:
    id, name, owner, folder, agent, added, about = row
    return SnapshotRecord(
        id, name, owner, os.fsdecode(folder), agent, added, msgspec.json.decode(about, type=SnapshotMetadata)
    )
