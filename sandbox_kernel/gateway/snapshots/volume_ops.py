"""The operations that create, list and delete volumes, and `prune`, which frees space."""

import asyncio
import contextlib
import os

from ...aio import to_thread_uncancellable
from ...api import messages as m
from ...api import snapshots as s
from ...engines import EngineUnavailable
from ...errors import SandboxError
from ...hostfs.folders import disk_use
from ...hostfs.safe_dir import translate_os_errors
from ...hostfs.settings_files import load_settings
from ...policy import values
from ...policy.regions import Region
from ...policy.schema import DEFAULT_PROFILE
from ...policy.values import argument
from ...store.relocation import known_folders
from ...store.snapshots.blobs import StorageAllowance
from ...store.snapshots.catalog import VolumeRecord, find_snapshot
from ...store.snapshots.manifest import size_of
from ...store.snapshots.store import SnapshotStore
from ...text import wellformed
from ..box import storage_limits
from ..call import Call, pair

_GARBAGE_LOCK_TIMEOUT = 30


async def create(call: Call, request: s.CreateVolume) -> s.Volume:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner
    name = argument("volume's name", values.name, request.name)
    capacity = argument("capacity", values.size(least=1 << 20), request.capacity)
    allowance = await storage_allowance(call, request.caller)

    def work() -> s.Volume:
        digest = None
        if request.snapshot:
            record = find_snapshot(snapshot_store.named(owner), request.snapshot, None)
            digest = getattr(record.about, request.part)
            if digest is None:
                raise SandboxError(
                    "bad_request", f"{record.label} was saved without its workspace.", "Leave `part` out."
                )
            with translate_os_errors():
                size = size_of(snapshot_store.blobs.manifest(digest))
            if error := storage_limits.capacity_error(size, capacity):
                raise error
            if size > allowance.left:
                raise allowance.refusal
        snapshot_store.create_volume(owner, name, capacity, None, digest)
        return _describe(snapshot_store, snapshot_store.volumes.find(owner, name))

    return await to_thread_uncancellable(work)


async def list_all(call: Call, request: m.Request) -> s.Volumes:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner

    def work() -> s.Volumes:
        volumes = snapshot_store.catalog.volumes("owner = ?", owner)
        return s.Volumes([_describe(snapshot_store, volume) for volume in volumes])

    return await asyncio.to_thread(work)


async def delete(call: Call, request: s.DeleteVolume) -> s.Volume:
    snapshot_store = call.gateway.snapshot_store

    def work() -> s.Volume:
        volume = snapshot_store.volumes.find(call.principal.owner, request.name)
        described = _describe(snapshot_store, volume)
        snapshot_store.volumes.delete(volume)
        snapshot_store.collect_garbage()
        return described

    return await to_thread_uncancellable(work)


async def prune(call: Call, request: s.Prune) -> s.PruneResult:
    snapshot_store = call.gateway.snapshot_store

    def on_disk() -> int:
        return sum(disk_use(str(top), (), 0)[0] for top in (snapshot_store.blobs.top, snapshot_store.volumes.top))

    def without_a_folder() -> list[VolumeRecord]:
        kept = snapshot_store.catalog.volumes("owner = ? AND kept_for NOT NULL", call.principal.owner)
        return [volume for volume in kept if not os.path.lexists(str(volume.kept_for))]

    def work() -> s.PruneResult:
        before = on_disk()
        used = {use.thing for use in snapshot_store.catalog.uses()}
        # A folder that has only been moved keeps its volumes.
        for folder in {str(volume.kept_for) for volume in without_a_folder()}:
            known_folders(call.gateway.runtime_paths).search(folder, request.caller.home)
        gone = [volume for volume in without_a_folder() if volume.place not in used]
        for volume in gone:
            snapshot_store.volumes.delete(volume)
        if not snapshot_store.collect_garbage(_GARBAGE_LOCK_TIMEOUT, thoroughly=True):
            raise SandboxError("in_use", "A snapshot is being saved or read.", "Try again when that is over.")
        images = _reclaim_images(call, request.caller)
        after = on_disk()
        return s.PruneResult(max(0, before - after), after, [volume.name for volume in gone], images)

    return await to_thread_uncancellable(work)


async def storage_allowance(call: Call, caller: m.Caller) -> StorageAllowance:
    """Return how much the caller may add to the snapshot store, under the quotas in its settings."""
    settings, _ = await asyncio.to_thread(load_settings, caller, DEFAULT_PROFILE, {}, call.gateway.write_history)
    quota_statuses = await call.gateway.telemetry.quota_statuses(call.principal.owner, settings.quota)
    return await to_thread_uncancellable(storage_limits.in_store, call.gateway.snapshot_store, quota_statuses)


def _describe(snapshot_store: SnapshotStore, volume: VolumeRecord) -> s.Volume:
    uses = snapshot_store.catalog.uses("thing = ?", volume.place)
    return s.Volume(
        name=volume.name,
        capacity=volume.capacity,
        used=snapshot_store.volumes.used(volume),
        created=volume.created,
        kept_for=volume.kept_for and wellformed(volume.kept_for),
        writers=sorted({use.name for use in uses if use.writes}),
        readers=sorted({use.name for use in uses if not use.writes}),
    )


def _reclaim_images(call: Call, caller: m.Caller) -> list[str]:
    """Remove the unused images on each of the caller's engines that answers, and return their names. This blocks."""
    settings, _ = load_settings(caller, DEFAULT_PROFILE, {}, call.gateway.write_history)
    regions = {(region.host, region.cert_path): region for region in (Region(), *settings.regions.values())}
    removed = []
    for region in regions.values():
        with contextlib.suppress(EngineUnavailable):
            removed += call.gateway.open_image_store(region.at_home(caller.home), caller.variables).reclaim()
    return removed


HANDLERS = [
    pair(s.VOLUME_CREATE, create),
    pair(s.VOLUME_LIST, list_all),
    pair(s.VOLUME_DELETE, delete),
    pair(s.PRUNE, prune),
]
