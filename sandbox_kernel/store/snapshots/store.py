"""The snapshots and volumes of one state folder. A snapshot exists from the moment that its record does."""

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
from ...hostfs.safe_dir import opened, translate_os_errors
from ...text import printable, quoted
from . import kept
from .blobs import BlobBatch, Blobs, StorageAllowance, charged_size, flush
from .catalog import Catalog, SnapshotMetadata, SnapshotRecord, StorageUse, VolumeRecord, add_use
from .folders import DigestCache, unpack
from .manifest import contents_of

_CACHED_TREES = 4
_UNWANTED = "name IS NULL AND id NOT IN (SELECT thing FROM uses)"

MAX_VOLUMES = 1000
"""The limit for each owner. Volumes that belong to folders do not count."""


class SnapshotStore:
    """The catalog, the content store and the volumes, and the operations that need more than one of them."""

    def __init__(self, state: Path) -> None:
        self.catalog = Catalog(state)
        self.blobs = Blobs(state / "snapshots")
        self.volumes = Volumes(state / "volumes", self.catalog)

    def named(self, owner: str) -> list[SnapshotRecord]:
        """Return an owner's snapshots that have names, oldest first."""
        return self.catalog.snapshots("owner = ? AND name NOT NULL", owner)

    @contextlib.contextmanager
    def batch(self, allowance: StorageAllowance) -> Iterator[BlobBatch]:
        """Yield a batch for a new snapshot. Its contents are discarded unless `publish` is called in the block."""
        with translate_os_errors(), self.blobs.shared_lock(), self.blobs.draft() as folder:
            yield BlobBatch(self.blobs, folder, allowance)

    def publish(
        self,
        batch: BlobBatch,
        name: str | None,
        whose: tuple[str, str, str | None],
        about: SnapshotMetadata,
        use: StorageUse | None = None,
    ) -> SnapshotRecord:
        """Commit a batch and record its snapshot. `whose` are the snapshot's owner, folder and agent."""
        # Create the catalog first. Contents with no catalog would look as if the catalog had been lost.
        with self.catalog.transaction():
            pass
        batch.commit()
        record = SnapshotRecord(secrets.token_hex(6), name, *whose, batch.added, about)
        self.catalog.add(record, use)
        return record

    def tree(self, digest: str) -> Path:
        """Return a read-only folder with a manifest's files. It stays while a snapshot with that layer is in use."""
        tree = self.blobs.trees / digest
        with translate_os_errors(), self.blobs.shared_lock():
            if not tree.exists():
                with self.blobs.draft() as draft:
                    unpack(self.blobs, self.blobs.manifest(digest), draft / "tree", read_only=True)
                    flush(draft)
                    try:
                        (draft / "tree").rename(tree)
                    except OSError:
                        if not tree.exists():  # otherwise another sandbox has just made it
                            raise
        return tree

    def copy(self, digest: str, target: Path) -> DigestCache:
        """Unpack a manifest at `target`, which must be missing or empty. It appears complete or not at all."""
        with translate_os_errors(), self.blobs.shared_lock(), self.blobs.draft() as draft:
            seen = unpack(self.blobs, self.blobs.manifest(digest), draft / "files")
            (draft / "files").rename(target)
        return seen

    def create_volume(self, owner: str, name: str, capacity: int | None, kept_for: str | None, of: str | None) -> None:
        """Create a volume. It is empty, or has the files of the manifest whose digest is `of`."""
        self.volumes.check_name(owner, name, kept_for)
        with translate_os_errors(), self.blobs.shared_lock(), self.blobs.draft() as draft:
            unpack(self.blobs, self.blobs.manifest(of) if of else {}, draft / "files")
            flush(draft, None if of else [])
            self.volumes.create(owner, name, capacity, kept_for, draft / "files")

    def release(self, sandbox: str, purpose: str | None = None) -> None:
        """End a sandbox's uses, and remove what nothing else needs."""
        written = self.catalog.uses("sandbox = ? AND purpose IS coalesce(?, purpose) AND writes", sandbox, purpose)
        if self.catalog.release(sandbox, purpose):
            for use in written:
                self.volumes.drop_if_unused(use.thing)
            self.collect_garbage()

    def collect_garbage(self, patience: float = 0, thoroughly: bool = False) -> bool:
        """Remove what nothing needs. Return False if the store stayed in use for `patience` seconds."""
        self.volumes.remove_loose()
        if not self.blobs.top.exists():
            return True
        with translate_os_errors(), self.blobs.exclusive_lock(patience) as is_locked:
            if is_locked:
                drafts = list(self.blobs.drafts.iterdir())
                if thoroughly or drafts or self.catalog.snapshots(_UNWANTED):
                    self._collect()
                for folder in (*drafts, *self._unused_trees()[0 if thoroughly else _CACHED_TREES :]):
                    self._remove(folder)
            return is_locked

    def total_bytes(self) -> int:
        """Return the size of all snapshots and volumes."""
        return self.catalog.added() + disk_use(str(self.volumes.top), (), 0)[0]

    def _collect(self) -> None:
        """Delete unwanted snapshots. Records go first and contents last, so nothing ever names a missing content."""
        self.catalog.verify()  # damage can hide a row without any error
        with self.catalog.transaction() as database:
            database.execute(f"DELETE FROM snapshots WHERE {_UNWANTED}")
        wanted: set[str] = set()
        charges = [(self._claim(record, wanted), record.id) for record in self.catalog.snapshots()]
        for folder in self.blobs.trees.iterdir():
            if folder.name not in wanted:
                self._remove(folder)
        for path in (*self.blobs.manifests.iterdir(), *self.blobs.objects.glob("*/*")):
            if path.name not in wanted:
                path.unlink()
        with self.catalog.transaction() as database:
            database.executemany("UPDATE snapshots SET added = ? WHERE id = ?", charges)

    def _claim(self, record: SnapshotRecord, wanted: set[str]) -> int:
        """Add a snapshot's digests to `wanted`. Return the size of those that were not in it yet."""
        sizes = {}
        for digest in set(record.manifests) - wanted:
            with contextlib.suppress(FileNotFoundError, SandboxError):  # a damaged manifest must not stop the rest
                sizes[digest] = (self.blobs.manifests / digest).stat().st_size
                sizes |= {content: entry.size for content, entry in contents_of(self.blobs.manifest(digest)).items()}
        new = sizes.keys() - wanted
        wanted |= new
        return sum(charged_size(sizes[digest]) for digest in new)

    def _unused_trees(self) -> list[Path]:
        """Return the trees that no sandbox uses, newest first."""
        used = {record.about.layer for record in self.catalog.snapshots("id IN (SELECT thing FROM uses)")}
        unused = (folder for folder in self.blobs.trees.iterdir() if folder.name not in used)
        return sorted(unused, key=os.path.getctime, reverse=True)

    def _remove(self, folder: Path) -> None:
        """Remove a folder. It is renamed first, so that half a tree cannot pass for a whole one."""
        remove_tree(folder.rename(self.blobs.drafts / secrets.token_hex(6)))


class Volumes:
    """The volumes of a state folder. Each lives in `top`, in the folder that its record's `place` names.

    A folder there is removed only if the catalog lists it as loose and nothing uses it. So losing the catalog never
    deletes a volume's files.
    """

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
        with opened(self.top / volume.place) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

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
