"""Taking a snapshot of a sandbox, which goes on running."""

import contextlib
import os
import platform
import posixpath
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from ...aio import to_thread_cancellable, to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...planning import Plan
from ...policy.folders import LAYER, WORKSPACE, within
from ...store.snapshots.blobs import BlobBatch, StorageAllowance
from ...store.snapshots.catalog import SnapshotMetadata, SnapshotRecord, StorageUse
from ...store.snapshots.folders import DigestCache, FolderCapture
from ...store.snapshots.manifest import Manifest, size_of
from ...store.snapshots.store import SnapshotStore
from ...store.snapshots.workspace import RestoreTarget
from ...text import printable
from ...wire import records
from ..box import compatibility, remote_layer, storage_limits
from ..box.boot import RunningBox
from ..box.layers import Layer
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from ..telemetry.telemetry import SandboxTelemetry

_VARIABLES = posixpath.basename(records.SAVED_VARIABLES)
_MAX_HEAD = 4 << 20
_Name = Annotated[str, msgspec.Meta(max_length=200)]


class _Head(msgspec.Struct):
    """The guest's word on its variables. The rest of that file is never read here."""

    saved: Annotated[list[_Name], msgspec.Meta(max_length=2000)]
    unsaved: Annotated[dict[_Name, _Name], msgspec.Meta(max_length=2000)]


@dataclass(frozen=True)
class SaveRequest:
    name: str | None = None
    """With none, it lasts as long as the `use`."""
    use: StorageUse | None = None
    dump: str | None = None
    """Of the variables, which a kernel has written."""
    workspace: bool = False
    only: frozenset[str] | None = None
    """Of the workspace, just these paths."""
    is_users: bool = False
    agent: str | None = None


async def save(sandbox: Sandbox, box: RunningBox, order: SaveRequest) -> SnapshotRecord:
    """Take a snapshot of a box's layer. Raise SandboxError if the sandbox has had another box since."""
    return await sandbox.save_lease.save(lambda: _save(sandbox, box, order), order.is_users)


async def _save(sandbox: Sandbox, box: RunningBox, order: SaveRequest) -> SnapshotRecord:
    if not sandbox.box or sandbox.box.connection is not box.connection:
        raise box.connection.lost()
    storage, layer, snapshot_store, plan = sandbox.layers, box.layer, sandbox.layers.snapshot_store, box.plan
    folder, image = plan.workspace.path, plan.settings.profile.image
    if order.name:
        await to_thread_uncancellable(snapshot_store.catalog.check_name, storage.owner, folder, order.name)
        await to_thread_uncancellable(
            storage_limits.check_count, snapshot_store, storage.owner, None if order.is_users else folder
        )
    quota_statuses = await sandbox.feature(SandboxTelemetry).quota_statuses()
    rooms = [await to_thread_uncancellable(storage_limits.in_store, snapshot_store, quota_statuses)]
    rooms += (
        []
        if order.is_users
        else [await to_thread_uncancellable(storage_limits.for_guest, snapshot_store, folder, plan.disk)]
    )
    dump = order.dump and f"{_VARIABLES}-{order.dump}"

    def skip(path: str) -> bool:
        return path.startswith(_VARIABLES) and path != dump

    async with adding(snapshot_store, min(rooms, key=lambda found: found.left)) as batch:
        is_known = bool(layer.last) and (snapshot_store.blobs.manifests / str(layer.last)).exists()
        seen: DigestCache = {}
        if plan.box.spec.volumes:
            earlier = (
                await to_thread_uncancellable(snapshot_store.blobs.manifest, layer.last)
                if is_known and layer.last
                else {}
            )
            files = await remote_layer.capture(box.files, batch, earlier, skip)
        else:
            files, seen = await to_thread_cancellable(batch.cancelled.set, _capture_layer, batch, layer, is_known, skip)
        head = await to_thread_uncancellable(_take_variables, batch, files, dump) if dump else None
        files = dict(sorted(files.items())) if dump else files
        work = (
            await to_thread_cancellable(batch.cancelled.set, _capture_workspace, batch, place_of(plan), order.only)
            if order.workspace
            else None
        )

        def publish() -> SnapshotRecord:
            about = SnapshotMetadata(
                layer=batch.add_manifest(files),
                workspace=None if work is None else batch.add_manifest(work),
                created=time.time(),
                source=sandbox.identity.name,
                size=size_of(files) + size_of(work or {}),
                files=len(files) + len(work or {}),
                image=image,
                base_image=layer.base_image or image,
                python=box.python,
                machine=platform.machine(),
                packages=compatibility.host_packages(plan),
                variables=[printable(name)[:500] for name in head.saved] if head else None,
                unsaved={printable(name)[:500]: printable(why)[:500] for name, why in head.unsaved.items()}
                if head
                else {},
                locked=sandbox.feature(Network).rule_overrides.locked,
            )
            return snapshot_store.publish(batch, order.name, (storage.owner, folder, order.agent), about, order.use)

        record = await to_thread_cancellable(batch.cancelled.set, publish)
    layer.seen, layer.last = seen, record.about.layer
    return record


def place_of(plan: Plan) -> RestoreTarget:
    space, top = plan.workspace, plan.mount_plan.mounts[0].source
    others = (*plan.mount_plan.protected, *plan.hidden, *(extra.source for extra in plan.extra_mounts))
    plan.mount_plan.masked.refresh()  # a file with credentials is neither saved nor overwritten, however new it is
    others += tuple(file.path for file in plan.mount_plan.masked.needed)
    skipped = frozenset(os.path.relpath(path, space.path) for path in others if within(path, space.path))
    is_users = space.shared and top == space.path
    return RestoreTarget(top, plan.mount_plan.pins[top].inode, skipped, is_users, plan.settings.profile.unprotect)


@contextlib.asynccontextmanager
async def adding(snapshot_store: SnapshotStore, room: StorageAllowance) -> AsyncIterator[BlobBatch]:
    with translate_os_errors():
        stack = contextlib.ExitStack()
        try:
            yield await to_thread_uncancellable(stack.enter_context, snapshot_store.batch(room))
        finally:
            await to_thread_uncancellable(stack.close)


def _capture_layer(
    batch: BlobBatch, layer: Layer, is_known: bool, skip: Callable[[str], bool]
) -> tuple[Manifest, DigestCache]:
    below = batch.blobs.manifest(layer.base.about.layer) if layer.base and not layer.is_whole else None
    capture = FolderCapture(batch, layer.seen if is_known else {}, skip, LAYER)
    return capture.folder(str(layer.folder), below), capture.seen


def _capture_workspace(batch: BlobBatch, place: RestoreTarget, only: frozenset[str] | None) -> Manifest:
    place.open().close()
    skip = place.skips if only is None else lambda path: path not in only
    return FolderCapture(batch, {}, skip, WORKSPACE).folder(place.path)


def _take_variables(batch: BlobBatch, files: Manifest, dump: str) -> _Head:
    """Gives them the name that a kernel looks for."""
    with contextlib.suppress(ValueError, RecursionError):
        if dump in files and files[dump].kind == "file":
            files[_VARIABLES] = files.pop(dump)
            with batch.open(files[_VARIABLES].content) as file:
                return msgspec.json.decode(file.readline(_MAX_HEAD), type=_Head)
    raise SandboxError("guest_error", "The kernel did not write its variables.", "Try again, or save without them.")
