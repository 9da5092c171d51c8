"""The snapshots and volumes of one state folder. A snapshot exists from the moment that its record does."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from ...errors import SandboxError
from ...hostfs.disk_use import disk_use
from ...hostfs.errors import translate_os_errors
from ...hostfs.removal import remove_tree
from .blobs import BlobBatch, Blobs, StorageAllowance, charged_size, flush
from .catalog import Catalog, SnapshotMetadata, SnapshotRecord, StorageUse
from .folders import DigestCache, unpack
from .manifest import contents_of
from .volumes import Volumes

_SPARE_TREES = 4
_UNWANTED = "name IS NULL AND id NOT IN (SELECT thing FROM uses)"


class SnapshotStore:
    def __init__(self, state: Path) -> None:
        self.catalog = Catalog(state)
        self.blobs = Blobs(state / "snapshots")
        self.volumes = Volumes(state / "volumes", self.catalog)

    def named(self, owner: str) -> list[SnapshotRecord]:
        return self.catalog.snapshots("owner = ? AND name NOT NULL", owner)

    @contextlib.contextmanager
    def batch(self, room: StorageAllowance) -> Iterator[BlobBatch]:
        with translate_os_errors(), self.blobs.shared_lock(), self.blobs.draft() as folder:
            yield BlobBatch(self.blobs, folder, room)

    def publish(
        self,
        batch: BlobBatch,
        name: str | None,
        whose: tuple[str, str, str | None],
        about: SnapshotMetadata,
        use: StorageUse | None = None,
    ) -> SnapshotRecord:
        """`whose` are its owner, its folder and its agent."""
        with self.catalog.transaction():  # contents that exist before the catalog does would look like a lost catalog's
            pass
        batch.commit()
        record = SnapshotRecord(secrets.token_hex(6), name, *whose, batch.added, about)
        self.catalog.add(record, use)
        return record

    def tree(self, digest: str) -> Path:
        """Made on first use. It lasts while a snapshot with that layer is in use."""
        place = self.blobs.trees / digest
        with translate_os_errors(), self.blobs.shared_lock():
            if not place.exists():
                with self.blobs.draft() as draft:
                    unpack(self.blobs, self.blobs.manifest(digest), draft / "tree", read_only=True)
                    flush(draft)
                    try:
                        (draft / "tree").rename(place)
                    except OSError:
                        if not place.exists():  # or else another sandbox was quicker
                            raise
        return place

    def copy(self, digest: str, target: Path) -> DigestCache:
        """Whole or not at all, in the place of a folder that is missing or empty."""
        with translate_os_errors(), self.blobs.shared_lock(), self.blobs.draft() as draft:
            seen = unpack(self.blobs, self.blobs.manifest(digest), draft / "files")
            (draft / "files").rename(target)
        return seen

    def create_volume(self, owner: str, name: str, capacity: int | None, kept_for: str | None, of: str | None) -> None:
        """Empty, or with what that manifest lists."""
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
        """Remove what nothing needs. False if others are at work, which leaves it for later."""
        self.volumes.remove_loose()
        if not self.blobs.top.exists():
            return True
        with translate_os_errors(), self.blobs.exclusive_lock(patience) as is_alone:
            if is_alone:
                drafts = list(self.blobs.drafts.iterdir())
                if thoroughly or drafts or self.catalog.snapshots(_UNWANTED):
                    self._collect()
                for folder in (*drafts, *self._unused_trees()[0 if thoroughly else _SPARE_TREES :]):
                    self._remove(folder)
            return is_alone

    def total_bytes(self) -> int:
        """The bytes of all snapshots and volumes."""
        return self.catalog.added() + disk_use(str(self.volumes.top), (), 0)[0]

    def _collect(self) -> None:
        """Records go first and contents last, so at no moment does anything name what has gone."""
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
        """Add its contents to those that are wanted. Returns the size of the ones that are new there."""
        sizes = {}
        for digest in set(record.manifests) - wanted:
            with contextlib.suppress(FileNotFoundError, SandboxError):  # a damaged one must not keep the rest
                sizes[digest] = (self.blobs.manifests / digest).stat().st_size
                sizes |= {content: entry.size for content, entry in contents_of(self.blobs.manifest(digest)).items()}
        new = sizes.keys() - wanted
        wanted |= new
        return sum(charged_size(sizes[digest]) for digest in new)

    def _unused_trees(self) -> list[Path]:
        """Newest first."""
        used = {record.about.layer for record in self.catalog.snapshots("id IN (SELECT thing FROM uses)")}
        unused = (folder for folder in self.blobs.trees.iterdir() if folder.name not in used)
        return sorted(unused, key=os.path.getctime, reverse=True)

    def _remove(self, folder: Path) -> None:
        """Half a tree must not pass for a whole one."""
        remove_tree(folder.rename(self.blobs.drafts / secrets.token_hex(6)))
