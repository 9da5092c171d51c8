"""Volumes: named folders that outlast the sandboxes that use them.

A folder below `volumes/` is removed only if the catalog lists it as loose and nothing uses it. So losing the catalog
never deletes a volume's files.
"""

import contextlib
import fcntl
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ...errors import SandboxError, suggest
from ...hostfs.folders import disk_use, remove_tree
from ...text import printable, quoted
from . import kept
from .catalog import Catalog, StorageUse, VolumeRecord, add_use

MAX_VOLUMES = 1000
"""The limit for each owner. Volumes that belong to folders do not count."""


class Volumes:
    """The volumes of a state folder. Each lives in `top`, in the folder that its record's `place` names."""

    def __init__(self, top: Path, catalog: Catalog) -> None:
        self.top = top
        self._catalog = catalog

    def used(self, volume: VolumeRecord) -> int:
        """Return the size of a volume's files."""
        carried = self._catalog.carried_by(volume)
        return carried.about.size if carried else disk_use(str(self.top / volume.place), (), 0)[0]

    def get(self, owner: str, name: str) -> VolumeRecord | None:
        found = self._catalog.volumes("owner = ? AND name = ?", owner, name)
        return found[0] if found else None

    def find(self, owner: str, name: str) -> VolumeRecord:
        """Return a volume, or raise SandboxError if there is none with this name."""
        if volume := self.get(owner, name):
            return volume
        known = [volume.name for volume in self._catalog.volumes("owner = ?", owner)]
        hint = f"Create it with `jupyter sandbox volume create {printable(name, 70)}`."
        hint = f"{suggest(name, known)} {hint}" if known else hint
        raise SandboxError("no_volume", f"There is no volume {quoted(name)}.", hint)

    def check_name(self, owner: str, name: str, kept_for: str | None) -> None:
        """Raise SandboxError if the name is taken, or if the owner may not have another volume."""
        if self.get(owner, name):
            raise SandboxError("name_taken", f"There is a volume named {quoted(name)} already.", "Pick another name.")
        if not kept_for and len(self._catalog.volumes("owner = ? AND kept_for IS NULL", owner)) >= MAX_VOLUMES:
            raise SandboxError("too_many", f"There are {MAX_VOLUMES:,} volumes, which is the limit.", "Delete some.")

    def rename(self, owner: str, name: str, new_name: str) -> None:
        """Rename a volume. Do nothing if there is no such volume, or if the new name is taken."""
        if self.get(owner, name):
            with self._catalog.transaction() as database:
                renaming = "UPDATE OR IGNORE volumes SET name = ? WHERE owner = ? AND name = ?"
                database.execute(renaming, (new_name, owner, name))

    def create(self, owner: str, name: str, capacity: int | None, kept_for: str | None, source: Path) -> None:
        """Create a volume by moving the folder `source`, which must be on the same disk."""
        with self._catalog.transaction() as database:
            self.check_name(owner, name, kept_for)
            source.rename(self.top / self._insert(database, owner, name, capacity, kept_for).place)

    def attach_kept(self, owner: str, name: str, folder: str, use: StorageUse) -> VolumeRecord:
        """Attach one of a folder's own volumes, which all its sandboxes write. It begins empty if it is missing."""
        with self._catalog.transaction() as database:
            volume = self.get(owner, name) or self._insert(database, owner, name, None, folder)
            add_use(database, self._use_of(volume.place, use))
            (self.top / volume.place).mkdir(exist_ok=True)
            kept.finish_move(self.top / volume.place)
        return volume

    def move_into(self, volume: VolumeRecord, mounted: Path, sandbox: str) -> bool:
        """Move a volume's files into a folder that a box has mounted. Return False if that fails or it is in use."""
        with self._catalog.transaction(), contextlib.suppress(OSError):
            if not self._other_uses(volume, sandbox):
                try:
                    kept.move_into(self.top / volume.place, mounted)
                    return True
                finally:
                    kept.finish_move(self.top / volume.place)
        return False

    @contextlib.contextmanager
    def locked(self, volume: VolumeRecord) -> Iterator[None]:
        """Hold an exclusive lock on a volume, against every other process that calls this."""
        descriptor = os.open(self.top / volume.place, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def drop_if_unused(self, place: str) -> None:
        """Delete a kept layer that no sandbox uses, if it holds nothing worth keeping."""
        where = "place = ? AND name LIKE ? AND place NOT IN (SELECT thing FROM uses UNION SELECT sandbox FROM uses)"
        with self._catalog.transaction() as database:
            for volume in self._catalog.volumes(f"kept_for NOT NULL AND {where}", place, f"{kept.LAYER_PREFIX}-%"):
                kept.finish_move(self.top / place)
                if kept.is_unused(self.top / place):
                    self._delete(database, volume)

    def attach(self, owner: str, name: str, use: StorageUse) -> VolumeRecord:
        """Record a sandbox's use of a named volume, which can have one writer or many readers."""
        with self._catalog.transaction() as database:
            volume = self.find(owner, name)
            others = self._other_uses(volume, use.sandbox)
            if volume.kept_for:
                message = printable(
                    f"The volume {name} keeps the packages of {volume.kept_for}, and cannot be attached."
                )
                raise SandboxError("bad_request", message, "Save a snapshot there, and create a volume from that.")
            if conflicting := [other for other in others if use.writes or other.writes]:
                verb = "writing" if conflicting[0].writes else "reading"
                raise SandboxError(
                    "in_use",
                    f"{conflicting[0].name} is {verb} the volume {quoted(name)}.",
                    f'It takes one writer or many readers. Wait for that sandbox to end, or attach "{name}:ro" to all.',
                )
            add_use(database, self._use_of(volume.place, use))
        if not (self.top / volume.place).is_dir():
            hint = f"Run `jupyter sandbox volume delete {name}`, and create it again."
            raise SandboxError("store_failed", f"The folder of the volume {quoted(name)} has gone.", hint)
        return volume

    def reserve(self, use: StorageUse) -> Path:
        """Return a path at which to build a folder for `replace`. Otherwise it is removed when the use ends."""
        place = secrets.token_hex(6)
        with self._catalog.transaction() as database:
            add_use(database, self._use_of(place, use))
            database.execute("INSERT INTO loose VALUES (?)", (place,))
        return self.top / place

    def replace(self, volume: VolumeRecord, place: str, sandbox: str, since: float | None) -> bool:
        """Make a reserved folder the volume's. Return False if another sandbox uses it, or did after `since`."""
        with self._catalog.transaction() as database:
            was_used = self._catalog.volumes("place = ? AND released > ?", volume.place, since)
            if was_used or self._other_uses(volume, sandbox):
                return False
            database.execute("UPDATE volumes SET place = ? WHERE place = ?", (place, volume.place))
            database.execute("UPDATE loose SET place = ? WHERE place = ?", (volume.place, place))
        return True

    def delete(self, volume: VolumeRecord) -> None:
        """Delete an unused volume's record. `remove_loose` removes its files later."""
        with self._catalog.transaction() as database:
            self._catalog.refuse_if_used(volume.place, f"The volume {quoted(volume.name)}")
            self._delete(database, volume)

    def remove_loose(self) -> None:
        """Remove the folders that belong to no volume and that no sandbox uses."""
        for (place,) in self._catalog.query("SELECT place FROM loose WHERE place NOT IN (SELECT thing FROM uses)"):
            remove_tree(self.top / place)
            with self._catalog.transaction() as database:
                database.execute("DELETE FROM loose WHERE place = ?", (place,))

    def _other_uses(self, volume: VolumeRecord, sandbox: str) -> list[StorageUse]:
        return self._catalog.uses("thing = ? AND sandbox != ?", volume.place, sandbox)

    def _insert(
        self, database: sqlite3.Connection, owner: str, name: str, capacity: int | None, kept_for: str | None
    ) -> VolumeRecord:
        volume = VolumeRecord(name, owner, secrets.token_hex(6), capacity, time.time(), kept_for)
        self.top.mkdir(0o700, exist_ok=True)
        row = *volume[:-1], kept_for and os.fsencode(kept_for)
        database.execute("INSERT INTO volumes VALUES (?,?,?,?,?,?,NULL)", row)
        return volume

    def _delete(self, database: sqlite3.Connection, volume: VolumeRecord) -> None:
        database.execute("DELETE FROM volumes WHERE place = ?", (volume.place,))
        database.execute("DELETE FROM uses WHERE sandbox = ?", (volume.place,))
        database.execute("INSERT OR IGNORE INTO loose VALUES (?)", (volume.place,))

    def _use_of(self, place: str, use: StorageUse) -> StorageUse:
        return use._replace(thing=place, purpose=use.purpose or str(self.top / place))
