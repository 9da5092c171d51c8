"""The snapshots and volumes of one state folder. A snapshot exists from the moment that its record does."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...hostfs.folders import disk_use, remove_tree
from .blobs import BlobBatch, Blobs, StorageAllowance, charged_size, flush
from .catalog import Catalog, SnapshotMetadata, SnapshotRecord, StorageUse
from .folders import DigestCache, unpack
from .manifest import contents_of
from .volumes import Volumes

_CACHED_TREES = 4
_UNWANTED = "name IS NULL AND id NOT IN (SELECT thing FROM uses)"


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
