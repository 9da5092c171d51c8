"""Take a snapshot of a sandbox while it goes on running."""

import contextlib
import logging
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
from ...hostfs.safe_dir import translate_os_errors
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
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from ..telemetry.telemetry import SandboxTelemetry

VARIABLES_FILE = posixpath.basename(records.SAVED_VARIABLES)
_MAX_HEADER_BYTES = 4 << 20
_Name = Annotated[str, msgspec.Meta(max_length=200)]

log = logging.getLogger(__name__)


class _VariablesHeader(msgspec.Struct):
    """The first line of a guest's saved variables, which is not trusted. The host never reads the rest."""

    saved: Annotated[list[_Name], msgspec.Meta(max_length=2000)]
    unsaved: Annotated[dict[_Name, _Name], msgspec.Meta(max_length=2000)]


@dataclass(frozen=True)
class SaveRequest:
    name: str | None
    """A snapshot with no name lasts only as long as its `use`."""
    use: StorageUse | None
    dump: str | None
    """The id of the file in the layer to which a kernel has written its variables."""
    workspace: bool
    only: frozenset[str] | None = None
    """If set, only these paths of the workspace are saved."""
    is_users: bool = False
    """True if the user asked for the snapshot, and not a guest or an MCP client."""
    agent: str | None = None


async def save(sandbox: Sandbox, box: RunningBox, request: SaveRequest) -> SnapshotRecord:
    """Take a snapshot of a box's layer. Raise SandboxError if the sandbox has had another box since."""
    return await sandbox.save_lease.save(lambda: _save(sandbox, box, request), request.is_users)


async def _save(sandbox: Sandbox, box: RunningBox, request: SaveRequest) -> SnapshotRecord:
    if not sandbox.box or sandbox.box.connection is not box.connection:
        raise box.connection.lost()
    snapshot_store = sandbox.layers.snapshot_store
    plan = box.plan
    image = plan.settings.profile.image
    dump = request.dump and f"{VARIABLES_FILE}-{request.dump}"
    async with open_batch(snapshot_store, await _check_limits(sandbox, plan, request)) as batch:
        files, seen = await _capture_layer(batch, box, lambda path: path.startswith(VARIABLES_FILE) and path != dump)
        header = None
        if dump:
            header = await to_thread_uncancellable(_take_variables, batch, files, dump)
            files = dict(sorted(files.items()))
        workspace = None
        if request.workspace:
            workspace = await to_thread_cancellable(batch.cancelled.set, _capture_workspace, batch, plan, request.only)

        def publish() -> SnapshotRecord:
            about = SnapshotMetadata(
                layer=batch.add_manifest(files),
                workspace=None if workspace is None else batch.add_manifest(workspace),
                created=time.time(),
                source=sandbox.identity.name,
                size=size_of(files) + size_of(workspace or {}),
                files=len(files) + len(workspace or {}),
                image=image,
                base_image=box.layer.base_image or image,
                python=box.python,
                machine=platform.machine(),
                packages=compatibility.host_packages(plan),
                locked=sandbox.feature(Network).rule_overrides.locked,
            )
            if header:
                about.variables = [printable(name)[:500] for name in header.saved]
                about.unsaved = {printable(name)[:500]: printable(why)[:500] for name, why in header.unsaved.items()}
            whose = sandbox.layers.owner, plan.workspace.path, request.agent
            return snapshot_store.publish(batch, request.name, whose, about, request.use)

        record = await to_thread_cancellable(batch.cancelled.set, publish)
    box.layer.digests = seen
    box.layer.last_manifest = record.about.layer
    log.debug("Saved the snapshot %s, which added %d bytes to the store", record.id, record.added)
    return record


async def _check_limits(sandbox: Sandbox, plan: Plan, request: SaveRequest) -> StorageAllowance:
    """Raise SandboxError if the snapshot cannot have its name. Return how much it may add to the store."""
    snapshot_store = sandbox.layers.snapshot_store
    owner = sandbox.layers.owner
    folder = plan.workspace.path
    quota_statuses = await sandbox.feature(SandboxTelemetry).quota_statuses()

    def check() -> StorageAllowance:
        if request.name:
            snapshot_store.catalog.check_name(owner, folder, request.name)
            storage_limits.check_count(snapshot_store, owner, None if request.is_users else folder)
        allowances = [storage_limits.in_store(snapshot_store, quota_statuses)]
        if not request.is_users:
            allowances.append(storage_limits.for_guest(snapshot_store, folder, plan.disk))
        return min(allowances, key=lambda allowance: allowance.left)

    return await to_thread_uncancellable(check)


def workspace_target(plan: Plan) -> RestoreTarget:
    """Return the host folder that a plan's guest has as its workspace, and what a snapshot leaves out of it."""
    workspace = plan.workspace
    top = plan.mount_plan.mounts[0].source
    others = (*plan.mount_plan.protected, *plan.hidden, *(extra.source for extra in plan.extra_mounts))
    plan.mount_plan.masked.refresh()  # a file with credentials is neither saved nor overwritten, however new it is
    others += tuple(file.path for file in plan.mount_plan.masked.needed)
    skipped = frozenset(os.path.relpath(path, workspace.path) for path in others if within(path, workspace.path))
    is_users = workspace.shared and top == workspace.path
    return RestoreTarget(top, plan.mount_plan.pins[top].inode, skipped, is_users, plan.settings.profile.unprotect)


@contextlib.asynccontextmanager
async def open_batch(snapshot_store: SnapshotStore, allowance: StorageAllowance) -> AsyncIterator[BlobBatch]:
    """Yield a batch of the store. It is opened and closed in a thread, since both may block."""
    with translate_os_errors():
        stack = contextlib.ExitStack()
        try:
            yield await to_thread_uncancellable(stack.enter_context, snapshot_store.batch(allowance))
        finally:
            await to_thread_uncancellable(stack.close)


async def _capture_layer(
    batch: BlobBatch, box: RunningBox, skip: Callable[[str], bool]
) -> tuple[Manifest, DigestCache]:
    """Add a box's layer to the batch. Return its manifest, and the cache for the next snapshot."""
    layer = box.layer
    # The files of the last snapshot need not be read again, unless its contents have been deleted.
    last = (
        layer.last_manifest if layer.last_manifest and (batch.blobs.manifests / layer.last_manifest).exists() else None
    )
    if box.plan.box.spec.volumes:
        earlier = await to_thread_uncancellable(batch.blobs.manifest, last) if last else {}
        return await remote_layer.capture(box.files, batch, earlier, skip), {}

    def capture_on_host() -> tuple[Manifest, DigestCache]:
        below = batch.blobs.manifest(layer.base.about.layer) if layer.base and not layer.is_whole else None
        capture = FolderCapture(batch, layer.digests if last else {}, skip, LAYER)
        return capture.folder(str(layer.folder), below), capture.seen

    return await to_thread_cancellable(batch.cancelled.set, capture_on_host)


def _capture_workspace(batch: BlobBatch, plan: Plan, only: frozenset[str] | None) -> Manifest:
    target = workspace_target(plan)
    target.open().close()  # raises if another folder has taken its place
    skip = target.skips if only is None else lambda path: path not in only
    return FolderCapture(batch, {}, skip, WORKSPACE).folder(target.path)


def _take_variables(batch: BlobBatch, files: Manifest, dump: str) -> _VariablesHeader:
    """Rename the file `dump` in the manifest to the name that a kernel loads. Return the file's header."""
    with contextlib.suppress(ValueError, RecursionError):
        if dump in files and files[dump].kind == "file":
            files[VARIABLES_FILE] = files.pop(dump)
            with batch.open(files[VARIABLES_FILE].content) as file:
                return msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=_VariablesHeader)
    raise SandboxError("guest_error", "The kernel did not write its variables.", "Try again, or save without them.")
