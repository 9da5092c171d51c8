"""The operations on the snapshot store that need no box: volumes, `prune`, and a snapshot's export and import."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...aio import to_thread_cancellable, to_thread_uncancellable
from ...api import messages as m
from ...api import snapshots as s
from ...engines import EngineUnavailable
from ...errors import SandboxError
from ...hostfs.folders import disk_use
from ...hostfs.safe_dir import SafeDir, translate_os_errors
from ...hostfs.settings_files import load_settings
from ...policy import values
from ...policy.regions import Region
from ...policy.schema import DEFAULT_PROFILE
from ...policy.values import argument
from ...store.relocation import known_folders
from ...store.snapshots import archive
from ...store.snapshots.blobs import BatchCancelled, BlobBatch, StorageAllowance
from ...store.snapshots.catalog import SnapshotRecord, VolumeRecord, find_snapshot
from ...store.snapshots.manifest import size_of
from ...store.snapshots.store import SnapshotStore
from ...text import printable, wellformed
from ..box import storage_limits
from ..call import Call, pair
from . import ops, save

T = TypeVar("T")

_GARBAGE_LOCK_TIMEOUT = 30
_REPORT_INTERVAL = 0.2


async def create_volume(call: Call, request: s.CreateVolume) -> s.Volume:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner
    name = argument("volume's name", values.name, request.name)
    capacity = argument("capacity", values.size(least=1 << 20), request.capacity)
    allowance = await _storage_allowance(call, request.caller)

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
            storage_limits.check_capacity(size, capacity)
            if size > allowance.left:
                raise allowance.refusal
        snapshot_store.create_volume(owner, name, capacity, None, digest)
        return _describe_volume(snapshot_store, snapshot_store.volumes.find(owner, name))

    return await to_thread_uncancellable(work)


async def list_volumes(call: Call, request: m.Request) -> s.Volumes:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner

    def work() -> s.Volumes:
        volumes = snapshot_store.catalog.volumes("owner = ?", owner)
        return s.Volumes([_describe_volume(snapshot_store, volume) for volume in volumes])

    return await asyncio.to_thread(work)


async def delete_volume(call: Call, request: s.DeleteVolume) -> s.Volume:
    snapshot_store = call.gateway.snapshot_store

    def work() -> s.Volume:
        volume = snapshot_store.volumes.find(call.principal.owner, request.name)
        described = _describe_volume(snapshot_store, volume)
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


async def _storage_allowance(call: Call, caller: m.Caller) -> StorageAllowance:
    """Return how much the caller may add to the snapshot store, under the quotas in its settings."""
    settings, _ = await asyncio.to_thread(load_settings, caller, DEFAULT_PROFILE, {}, call.gateway.write_history)
    quota_statuses = await call.gateway.telemetry.quota_statuses(call.principal.owner, settings.quota)
    return await to_thread_uncancellable(storage_limits.in_store, call.gateway.snapshot_store, quota_statuses)


def _describe_volume(snapshot_store: SnapshotStore, volume: VolumeRecord) -> s.Volume:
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


async def export(call: Call, request: s.ExportSnapshot) -> s.ExportResult:
    blobs = call.gateway.snapshot_store.blobs
    cancelled = threading.Event()
    progress = _progress_reporter(call, cancelled)

    def work() -> s.ExportResult:
        path = call.host_path(request.path)
        folder, name = os.path.split(path)
        with translate_os_errors(), blobs.shared_lock(), _open_or_explain(SafeDir, folder) as directory:
            record = find_snapshot(ops.visible(call), request.name, None)
            existing = directory.stat(name or ".")
            if existing and not (request.overwrite and existing.is_file):
                hint = "Pass `overwrite`, or name another." if existing.is_file else "Name a file."
                raise SandboxError("file_exists", printable(f"{path} is there already."), hint)
            with directory.atomic_file(name, 0o600, time.time_ns()) as file:
                archive.write(blobs, record, file.write, progress)
                return s.ExportResult(wellformed(path), file.commit(existing).size)

    return await to_thread_cancellable(cancelled.set, work)


async def import_(call: Call, request: s.ImportSnapshot) -> s.Snapshot:
    snapshot_store = call.gateway.snapshot_store
    owner = call.principal.owner
    name = request.name and argument("snapshot's name", values.name, request.name)
    path = await asyncio.to_thread(call.host_path, request.path)
    folder = await asyncio.to_thread(call.host_path, request.folder) if request.folder else ""
    if folder and not os.path.isdir(folder):
        raise SandboxError("not_a_folder", printable(f"{folder} is not a folder."), "Name a workspace.")
    await to_thread_uncancellable(storage_limits.check_count, snapshot_store, owner, None)

    def check_name(stored_name: str) -> None:
        snapshot_store.catalog.check_name(owner, folder, name or stored_name)

    def work(batch: BlobBatch, progress: archive.OnProgress) -> SnapshotRecord:
        with (
            _open_or_explain(SafeDir, os.path.dirname(path)) as directory,
            _open_or_explain(directory.open, os.path.basename(path), path) as file,
        ):
            stored_name, about = archive.ArchiveReader(file, path, progress).take(batch, check_name)
        return snapshot_store.publish(batch, name or stored_name, (owner, folder, None), about)

    async with save.open_batch(snapshot_store, await _storage_allowance(call, request.caller)) as batch:
        progress = _progress_reporter(call, batch.cancelled)
        return ops.describe(await to_thread_cancellable(batch.cancelled.set, work, batch, progress), [])


def _open_or_explain(open_path: Callable[[str], T], path: str, shown: str | None = None) -> T:
    try:
        return open_path(path)
    except OSError as error:
        reasons = {errno.ENOENT: "no_such_file", errno.EACCES: "permission_denied", errno.ENOTDIR: "not_a_folder"}
        message = printable(f"{shown or path} cannot be used: {error.strerror}.")
        raise SandboxError(reasons.get(error.errno or 0, "not_a_file"), message, "Check the path.") from None


def _progress_reporter(call: Call, cancelled: threading.Event) -> archive.OnProgress:
    """Return a callback for a worker thread. It sends progress events, and raises once `cancelled` is set."""
    loop = asyncio.get_running_loop()
    due = time.monotonic() + _REPORT_INTERVAL

    async def emit(event: m.Event) -> None:
        with contextlib.suppress(OSError):
            await call.emit(event)

    def report(done: int, total: int) -> None:
        nonlocal due
        if cancelled.is_set():
            raise BatchCancelled
        if time.monotonic() > due:
            due = time.monotonic() + _REPORT_INTERVAL
            sending = asyncio.run_coroutine_threadsafe(emit(m.Event(done=done, total=total)), loop)
            while not concurrent.futures.wait([sending], _REPORT_INTERVAL).done:
                if cancelled.is_set():
                    sending.cancel()
                    raise BatchCancelled

    return report


HANDLERS = [
    pair(s.VOLUME_CREATE, create_volume),
    pair(s.VOLUME_LIST, list_volumes),
    pair(s.VOLUME_DELETE, delete_volume),
    pair(s.PRUNE, prune),
    pair(s.SNAPSHOT_EXPORT, export),
    pair(s.SNAPSHOT_IMPORT, import_),
]
