"""Keeping a layer that is on an engine's own disk, by way of a snapshot on this machine.

Each notebook of a folder has its own copy there. So a save does not replace the snapshot: it adds what this sandbox has
changed since its last save, and the other notebooks' work stays.
"""

import asyncio
import contextlib
import posixpath
import time
from collections.abc import AsyncIterator, Mapping

from ...aio import to_thread_uncancellable
from ...engines import Progress
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...planning import Plan
from ...policy.folders import LAYER
from ...store.snapshots import kept
from ...store.snapshots.blobs import BlobBatch
from ...store.snapshots.catalog import SnapshotMetadata, StorageUse, VolumeRecord
from ...store.snapshots.manifest import Manifest, size_of
from ...wire import records
from ..box import remote_layer, storage_limits
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles
from ..box.layers import Layer, LayerStore
from ..sandbox.feature import LAYER_EVENTS, Feature
from ..sandbox.notices import Notices
from .save import adding

_QUIET = 1.0
"""Seconds between a cell's end and the save."""
_IDLE_SHARE = 20
"""A layer that takes long to look through is saved less often."""
_LAST_SAVE = 600
_VARIABLES = posixpath.basename(records.SAVED_VARIABLES)
_HOLD = "carried"
_MOST_SCAFFOLDING = 200


class RemoteLayerKeeper(Feature):
    """One for each sandbox. It does nothing unless the sandbox's layer is `carried_in` a volume."""

    def __init__(self, storage: LayerStore, notices: Notices) -> None:
        self._storage = storage
        self._notices = notices
        self._box: tuple[AgentConnection, Plan, Layer] | None = None
        self._agreed: Manifest = {}
        """The layer's files when it was last filled or saved."""
        self._is_wanted = asyncio.Event()
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        """Fill a new layer before any of the guest's code runs, and save it before the box stops."""
        await self._fill(box.connection, box.plan, box.layer, progress)
        yield
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE):
                await self._save()

    async def _fill(self, connection: AgentConnection, plan: Plan, layer: Layer, progress: Progress) -> None:
        earlier, self._box = self._box, None
        if not (volume := layer.carried_in):
            return
        files = GuestFiles(connection, plan)
        is_same_layer = earlier is not None and earlier[2].folder == layer.folder
        # An engine can lose its volumes. The next save must not take that for the deletion of all that is kept.
        if not layer.is_filled or (is_same_layer and await _is_bare(files)):
            with translate_os_errors():
                self._agreed = await to_thread_uncancellable(self._hold_kept, volume)
                if self._agreed:
                    progress("Sending the packages that were kept for this folder")
                    await remote_layer.fill(files, self._storage.snapshot_store.blobs, self._agreed)
            layer.is_filled = True
        self._box = connection, plan, layer
        connection.tasks.spawn(self._keep_up())

    def on_event(self, kind: str, details: Mapping[str, object]) -> None:
        if kind in LAYER_EVENTS:
            self._is_wanted.set()

    async def _keep_up(self) -> None:
        while True:
            await self._is_wanted.wait()
            await asyncio.sleep(_QUIET)
            self._is_wanted.clear()
            began = time.monotonic()
            await self._save()
            await asyncio.sleep(min(60, _IDLE_SHARE * (time.monotonic() - began)))

    async def _save(self) -> None:
        async with self._turn:
            if not (self._box and self._box[0].alive):
                return
            connection, plan, layer = self._box
            snapshot_store = self._storage.snapshot_store
            try:
                async with adding(
                    snapshot_store, await to_thread_uncancellable(storage_limits.in_store, snapshot_store, ())
                ) as batch:
                    found = await remote_layer.capture(GuestFiles(connection, plan), batch, self._agreed, _is_left_out)
                    files = _without_scaffolding(found)
                    if layer.carried_in and _contents(files) != _contents(self._agreed):
                        await to_thread_uncancellable(self._publish, batch, layer.carried_in, files, plan)
                        self._agreed = files
                await to_thread_uncancellable(snapshot_store.collect_garbage)
            except SandboxError as error:
                if connection.alive:
                    self._notices.show(
                        f"The installed packages and home folder could not be kept. {error.message} {error.hint}",
                        keep=True,
                    )

    def _hold_kept(self, volume: VolumeRecord) -> Manifest:
        """Return the kept files, and keep their content in the store for as long as this sandbox relies on it."""
        catalog, use = self._storage.snapshot_store.catalog, self._storage.use(_HOLD)
        with self._storage.snapshot_store.blobs.shared_lock():
            record = catalog.carried_by(volume)
            catalog.release(use.sandbox, _HOLD)
            if record:
                catalog.hold(record, use)
            return self._storage.snapshot_store.blobs.manifest(record.about.layer) if record else {}

    def _publish(self, batch: BlobBatch, volume: VolumeRecord, files: Manifest, plan: Plan) -> None:
        """Add this sandbox's changes to the volume's snapshot."""
        snapshot_store, image = self._storage.snapshot_store, plan.settings.profile.image

        def publish(manifest: Manifest, use: StorageUse) -> None:
            earlier = snapshot_store.catalog.uses("sandbox = ? AND purpose = ?", use.sandbox, use.purpose)
            if manifest:
                about = SnapshotMetadata(
                    layer=batch.add_manifest(manifest),
                    created=time.time(),
                    source=volume.name,
                    size=size_of(manifest),
                    files=len(manifest),
                    image=image,
                    base_image=image,
                    python="",
                    machine="",
                )
                snapshot_store.publish(batch, None, (volume.owner, "", None), about, use)
                batch.added = 0  # the next record is charged only for what it adds itself
            for old in earlier:
                snapshot_store.catalog.release(old.sandbox, old.purpose, old.thing)

        with snapshot_store.volumes.locked(volume):
            record = snapshot_store.catalog.carried_by(volume)
            present = snapshot_store.blobs.manifest(record.about.layer) if record else {}
            publish(merge(self._agreed, files, present), StorageUse("", volume.place, volume.name, kept.CARRIED))
            publish(files, self._storage.use(_HOLD))


def merge(agreed: Manifest, ours: Manifest, theirs: Manifest) -> Manifest:
    """Make in `theirs` the changes that led from `agreed` to `ours`."""
    merged = {path: entry for path, entry in theirs.items() if path in ours or path not in agreed}
    before = _contents(agreed)
    merged |= {path: ours[path] for path, entry in _contents(ours).items() if before.get(path) != entry}
    # One side may have removed a folder that the other has added to.
    folders = {path: entry for path, entry in (agreed | theirs | ours).items() if entry.kind == "folder"}
    for path in list(merged):
        while (path := posixpath.dirname(path)) and path not in merged:
            merged[path] = folders[path]
    result: Manifest = {}
    for path, entry in sorted(merged.items()):
        parent = posixpath.dirname(path)
        if not parent or (parent in result and result[parent].kind == "folder"):
            result[path] = entry
    return result


async def _is_bare(files: GuestFiles) -> bool:
    listed, is_cut = await files.walk(LAYER, limit=_MOST_SCAFFOLDING)
    return not is_cut and all(kept.is_scaffolding(path, e.kind, e.target or "") for path, e in listed.items())


def _is_left_out(path: str) -> bool:
    return path.startswith(_VARIABLES) or kept.is_scaffolding(path, "file")


def _without_scaffolding(files: Manifest) -> Manifest:
    wanted = {path for path, entry in files.items() if not kept.is_scaffolding(path, entry.kind, entry.content)}
    for path in list(wanted):
        while (path := posixpath.dirname(path)) and path not in wanted:
            wanted.add(path)
    return {path: entry for path, entry in files.items() if path in wanted}


def _contents(files: Manifest) -> Manifest:
    """Leave out the times of folders and symlinks, which change as a layer is filled."""
    return {path: entry if entry.kind == "file" else entry._replace(modified=0) for path, entry in files.items()}
