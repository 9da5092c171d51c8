"""Keep a layer that is on an engine's own disk, by saving it as a snapshot on the host.

Each notebook of a folder has its own copy of the layer there. So a save does not replace the snapshot. It adds what
this sandbox has changed since its last save, and the other notebooks' work stays.
"""

import asyncio
import contextlib
import logging
import posixpath
import time
from collections.abc import AsyncIterator, Collection, Mapping

from ...aio import to_thread_uncancellable, wait_at_most
from ...engines import Progress
from ...errors import SandboxError
from ...hostfs.diff import diff
from ...hostfs.safe_dir import translate_os_errors
from ...planning import Plan
from ...policy.folders import LAYER
from ...store.snapshots import kept
from ...store.snapshots.blobs import BlobBatch
from ...store.snapshots.catalog import SnapshotMetadata, StorageUse, VolumeRecord
from ...store.snapshots.manifest import Manifest, size_of
from ..box import remote_layer, storage_limits
from ..box.boot import RunningBox
from ..box.guest_files import GuestFiles
from ..box.layers import LayerStore
from ..sandbox.feature import LAYER_EVENTS, Feature
from ..sandbox.notices import Notices
from .save import VARIABLES_FILE, open_batch

_SAVE_DELAY = 1.0
"""Seconds between a cell's end and the save."""
_PAUSE_FACTOR = 20
"""The pause after a save is this many times as long as the save took, up to a minute."""
_LAST_SAVE_TIMEOUT = 600
_HOLD_PURPOSE = "carried"
_MAX_SCAFFOLDING_ENTRIES = 200

log = logging.getLogger(__name__)


class RemoteLayerKeeper(Feature):
    """Fills and saves one sandbox's kept layer. It does nothing unless the layer has a `remote_volume`."""

    def __init__(self, layers: LayerStore, notices: Notices) -> None:
        self._layers = layers
        self._notices = notices
        self._box: RunningBox | None = None
        self._baseline: Manifest = {}
        """The layer's files when it was last filled or saved."""
        self._may_have_changed = asyncio.Event()
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        """Fill a new layer before any of the guest's code runs, and save it before the box stops."""
        await self._fill(box, progress)
        yield
        if not await wait_at_most(_LAST_SAVE_TIMEOUT, self._save()):
            log.debug("The last save of the kept layer timed out")

    async def _fill(self, box: RunningBox, progress: Progress) -> None:
        earlier = self._box
        self._box = None
        layer = box.layer
        if not layer.remote_volume:
            return
        is_same_layer = earlier is not None and earlier.layer.folder == layer.folder
        # An engine can lose its volumes. The next save must not take that for the deletion of all that is kept.
        if not layer.is_filled or (is_same_layer and await _is_bare(box.files)):
            with translate_os_errors():
                self._baseline = await to_thread_uncancellable(self._hold_kept, layer.remote_volume)
                log.debug("Filling the layer with %d kept entries", len(self._baseline))
                if self._baseline:
                    progress("Sending the packages that were kept for this folder")
                    await remote_layer.fill(box.files, self._layers.snapshot_store.blobs, self._baseline)
            layer.is_filled = True
        self._box = box
        box.connection.tasks.spawn(self._save_after_changes())

    def on_event(self, kind: str, details: Mapping[str, object]) -> None:
        if kind in LAYER_EVENTS:
            self._may_have_changed.set()

    async def _save_after_changes(self) -> None:
        while True:
            await self._may_have_changed.wait()
            await asyncio.sleep(_SAVE_DELAY)
            self._may_have_changed.clear()
            began = time.monotonic()
            await self._save()
            await asyncio.sleep(min(60, _PAUSE_FACTOR * (time.monotonic() - began)))

    async def _save(self) -> None:
        async with self._lock:
            box = self._box
            if not (box and box.alive and box.layer.remote_volume):
                return
            snapshot_store = self._layers.snapshot_store
            try:
                allowance = await to_thread_uncancellable(storage_limits.in_store, snapshot_store, ())
                async with open_batch(snapshot_store, allowance) as batch:
                    found = await remote_layer.capture(box.files, batch, self._baseline, _is_left_out)
                    files = _without_scaffolding(found)
                    if _comparable(files) != _comparable(self._baseline):
                        log.debug("Saving the changes to the kept layer")
                        await to_thread_uncancellable(self._publish, batch, box.layer.remote_volume, files, box.plan)
                        self._baseline = files
                await to_thread_uncancellable(snapshot_store.collect_garbage)
            except SandboxError as error:
                if box.alive:
                    self._notices.show(
                        f"The installed packages and home folder could not be kept. {error.message} {error.hint}",
                        keep=True,
                    )

    def _hold_kept(self, volume: VolumeRecord) -> Manifest:
        """Return the kept files, and keep their content in the store for as long as this sandbox relies on it."""
        catalog = self._layers.snapshot_store.catalog
        blobs = self._layers.snapshot_store.blobs
        use = self._layers.use(_HOLD_PURPOSE)
        with blobs.shared_lock():
            record = catalog.carried_by(volume)
            catalog.release(use.sandbox, _HOLD_PURPOSE)
            if record:
                catalog.hold(record, use)
            return blobs.manifest(record.about.layer) if record else {}

    def _publish(self, batch: BlobBatch, volume: VolumeRecord, files: Manifest, plan: Plan) -> None:
        """Add this sandbox's changes to the volume's snapshot."""
        snapshot_store = self._layers.snapshot_store
        image = plan.settings.profile.image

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
            publish(merge(self._baseline, files, present), StorageUse("", volume.place, volume.name, kept.CARRIED))
            publish(files, self._layers.use(_HOLD_PURPOSE))


def merge(baseline: Manifest, ours: Manifest, theirs: Manifest) -> Manifest:
    """Return `theirs` with the changes that led from `baseline` to `ours`."""
    merged = dict(theirs)
    for path, kind in diff(_comparable(baseline), _comparable(ours)).items():
        if kind == "deleted":
            merged.pop(path, None)
        else:
            merged[path] = ours[path]
    # One side may have removed a folder that the other has added to.
    folders = {path: entry for path, entry in (baseline | theirs | ours).items() if entry.kind == "folder"}
    merged |= {path: folders[path] for path in _missing_parents(merged)}
    result: Manifest = {}
    for path, entry in sorted(merged.items()):
        parent = posixpath.dirname(path)
        if not parent or (parent in result and result[parent].kind == "folder"):
            result[path] = entry
    return result


async def _is_bare(files: GuestFiles) -> bool:
    """Return True if the guest's layer holds nothing but what every box creates itself."""
    listed, is_truncated = await files.walk(LAYER, limit=_MAX_SCAFFOLDING_ENTRIES)
    return not is_truncated and all(kept.is_scaffolding(path, e.kind, e.target or "") for path, e in listed.items())


def _is_left_out(path: str) -> bool:
    return path.startswith(VARIABLES_FILE) or kept.is_scaffolding(path, "file")


def _without_scaffolding(files: Manifest) -> Manifest:
    wanted = {path for path, entry in files.items() if not kept.is_scaffolding(path, entry.kind, entry.content)}
    wanted |= _missing_parents(wanted)
    return {path: entry for path, entry in files.items() if path in wanted}


def _missing_parents(paths: Collection[str]) -> set[str]:
    """Return the folders above `paths` that are not among them."""
    missing = set()
    for path in paths:
        parent = posixpath.dirname(path)
        while parent and parent not in paths and parent not in missing:
            missing.add(parent)
            parent = posixpath.dirname(parent)
    return missing


def _comparable(files: Manifest) -> Manifest:
    """Return a manifest without the times of folders and symlinks, which change as a layer is filled."""
    return {path: entry if entry.kind == "file" else entry._replace(modified=0) for path, entry in files.items()}
