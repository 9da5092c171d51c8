"""The operations that save, restore, list and delete snapshots, and that undo cells."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from ...aio import to_thread_uncancellable
from ...api import snapshots as s
from ...errors import SandboxError, no_sandbox
from ...hostfs.safe_dir import translate_os_errors
from ...hostfs.settings_files import load_settings
from ...hostfs.transaction import Transaction
from ...planning import Plan
from ...policy import values
from ...policy.access import Role, authorize
from ...policy.schema import DEFAULT_PROFILE
from ...policy.values import argument
from ...store.snapshots.catalog import SnapshotRecord, StorageUse, find_snapshot
from ...store.snapshots.store import SnapshotStore
from ...store.snapshots.workspace import plan_restore
from ...store.snapshots.workspace import restore as restore_files
from ...text import printable, quoted, wellformed
from ..box import compatibility
from ..call import Call, pair
from ..kernels import namespace
from ..kernels.notebook import Kernels
from ..network.network import Network
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from ..workspace_sync.scheduler import WorkspaceSync
from . import save as saving
from .checkpoints import Checkpoint, Checkpoints

_GARBAGE_LOCK_TIMEOUT = 2
_MAX_LEFT_PATHS = 100
_MAX_PREVIEWED_PATHS = 5000


async def save(call: Call, request: s.SaveSnapshot) -> s.Snapshot:
    name = argument("snapshot's name", values.name, request.name)
    record = await take_snapshot(call, name, None, request.variables, request.workspace, request.dump)
    call.record("snapshot-saved", snapshot=name, id=record.id, added=record.added)
    return describe(record, [])


async def take_snapshot(
    call: Call, name: str | None, use: StorageUse | None, with_variables: bool, workspace: bool, dump: str | None = None
) -> SnapshotRecord:
    """Take a snapshot of the call's sandbox. `dump` names variables that the calling kernel has written already."""
    sandbox = call.sandbox
    box = await sandbox.ensure_running(call.progress)
    plan = box.plan
    await to_thread_uncancellable(
        sandbox.layers.snapshot_store.catalog.check_name, sandbox.layers.owner, plan.workspace.path, name
    )

    # A guest's call cannot use the notebook's kernel, which is busy with the cell that waits for this reply.
    notebook = sandbox.relay.kernel if plan.kernel.is_ipython and not call.principal.sandbox else None
    run = sandbox.feature(Kernels).runner(box, notebook, call.progress)
    async with contextlib.AsyncExitStack() as stack:
        if with_variables and not dump:
            dump = await stack.enter_async_context(namespace.dumped(run, box.files))
        save_request = saving.SaveRequest(
            name=name,
            use=use,
            dump=dump if with_variables else None,
            workspace=workspace,
            is_users=call.principal.role is Role.USER,
            agent=sandbox.identity.agent,
        )
        return await sandbox.unless_destroyed(saving.save(sandbox, box, save_request))


async def restore(call: Call, request: s.RestoreSnapshot) -> s.RestoreResult:
    plan = call.sandbox.require_plan()
    record = find_snapshot(await to_thread_uncancellable(visible, call), request.name, plan.workspace.path)
    if request.workspace:
        _check_workspace(call, record, plan)
    elif request.dry_run or request.as_shown:
        message = "`dry_run` and `as_shown` are about the workspace's files, which this restore would not change."
        raise SandboxError("bad_request", message, "Add `workspace`, or leave them out.")
    check_lock(call, record)

    async def afterwards(plan: Plan) -> None:
        call.record("restored", snapshot=record.name, id=record.id, workspace=request.workspace)

    replacement = _replacement_for(call, "restored", record, request.variables)
    if request.dry_run:
        return await _dry_run(call, record, plan)
    files = _WorkspaceRestore(call.sandbox, record, request.as_shown)
    is_pending = await call.replace_box(
        replace(replacement, restore_workspace=files.begin if request.workspace else None, afterwards=(afterwards,))
    )
    return s.RestoreResult(
        snapshot=describe(record, await to_thread_uncancellable(call.gateway.snapshot_store.catalog.uses)),
        pending=is_pending,
        saved=files.backup,
        left=[printable(path) for path in files.left[:_MAX_LEFT_PATHS]],
    )


class _WorkspaceRestore:
    """Puts a snapshot's files in the workspace, as part of a replacement, and keeps the outcome for the reply."""

    def __init__(self, sandbox: Sandbox, record: SnapshotRecord, as_shown: str | None) -> None:
        """`as_shown` is the token of a dry run, if the restore must do exactly what that listed."""
        self.backup: str | None = None
        """The folder with the files that were overwritten or deleted."""
        self.left: list[str] = []
        """The paths that were left as they are."""
        self._sandbox = sandbox
        self._digest = record.about.workspace
        self._as_shown = as_shown

    async def begin(self, plan: Plan, undo: contextlib.AsyncExitStack) -> Transaction:
        digest = self._digest
        assert digest
        blobs = self._sandbox.layers.snapshot_store.blobs
        sync = self._sandbox.feature(WorkspaceSync)
        target = saving.workspace_target(plan)
        await sync.sync()
        with translate_os_errors():
            directory = target.open()
            undo.callback(directory.close)
            transaction = Transaction(directory, plan.folders.runtime_paths.state)
            undo.push_async_callback(to_thread_uncancellable, transaction.end, False)
            self.left = await to_thread_uncancellable(
                lambda: restore_files(blobs, blobs.manifest(digest), target, transaction, as_shown=self._as_shown)
            )
        if transaction.backup.folder.exists():
            self.backup = str(transaction.backup.folder)
        await sync.sync()
        return transaction


async def _dry_run(call: Call, record: SnapshotRecord, plan: Plan) -> s.RestoreResult:
    """List what restoring a snapshot's workspace would do to the files, and change nothing."""
    blobs = call.sandbox.layers.snapshot_store.blobs
    target = saving.workspace_target(plan)

    def work() -> s.RestoreResult:
        assert record.about.workspace
        with translate_os_errors(), target.open() as directory:
            found = plan_restore(blobs.manifest(record.about.workspace), target, directory)
        paths: dict[str, list[str]] = {"deleted": [], "overwritten": [], "added": []}
        for path, effect in found.effects().items():
            paths[effect].append(printable(path))
        preview = s.RestorePreview(
            folder=wellformed(target.path),
            counts={effect: len(listed) for effect, listed in paths.items()},
            token=found.token(),
            **{effect: listed[:_MAX_PREVIEWED_PATHS] for effect, listed in paths.items()},
        )
        return s.RestoreResult(
            snapshot=describe(record, call.gateway.snapshot_store.catalog.uses()),
            pending=False,
            left=[printable(path) for path in sorted(found.held)[:_MAX_LEFT_PATHS]],
            preview=preview,
        )

    await call.sandbox.feature(WorkspaceSync).sync()
    async with call.reading():
        return await to_thread_uncancellable(work)


async def undo(call: Call, request: s.Undo) -> s.UndoResult:
    checkpoints = call.sandbox.feature(Checkpoints)
    point = _find_checkpoint(call.sandbox, request)
    assert point.record

    async def afterwards(plan: Plan) -> None:
        call.record("restored", cell=point.turn.number)
        await checkpoints.forget_from(point)
        for note in await to_thread_uncancellable(checkpoints.put_files_back, point, plan):
            call.sandbox.notices.show(note, keep=True)

    replacement = _replacement_for(call, "put back", point.record, with_variables=True)
    is_pending = await call.replace_box(
        replace(replacement, undoes_since=point.record.about.created, afterwards=(afterwards,))
    )
    return s.UndoResult(cell=point.turn.number, pending=is_pending, unsaved=point.record.about.unsaved)


async def list_all(call: Call, request: s.ListSnapshots) -> s.Snapshots:
    async with call.reading():
        records = await to_thread_uncancellable(visible, call)
    if request.of:
        sandbox = call.gateway.find(request.of)
        if sandbox and not authorize(call.principal, s.SNAPSHOT_LIST, sandbox.target):
            records = [record for record in records if record.folder == sandbox.require_plan().workspace.path]
        else:
            records = [record for record in records if record.about.source == request.of]
            if not records:
                raise no_sandbox(quoted(request.of))
    uses = await to_thread_uncancellable(call.gateway.snapshot_store.catalog.uses)
    if call.principal.role is not Role.USER:
        usable_ids = {sandbox.identity.id for sandbox in _usable_sandboxes(call)}
        uses = [use for use in uses if use.sandbox in usable_ids]
    return s.Snapshots([describe(record, uses) for record in records])


async def delete(call: Call, request: s.DeleteSnapshot) -> s.Snapshot:
    snapshot_store = call.gateway.snapshot_store
    caller = call.addressed.planner.caller if call.addressed else request.caller

    def work() -> SnapshotRecord:
        record = find_snapshot(visible(call), request.name, None)
        named = load_settings(caller, DEFAULT_PROFILE, {}, call.gateway.write_history)[0].snapshots if caller else {}
        # A snapshot that a profile starts from must stay. Otherwise a guest could put its own in that one's place.
        if profile := named.get(record.id) or (_is_first(snapshot_store, record) and named.get(str(record.name))):
            message = f"{record.label} is what the profile {profile} starts from."
            raise SandboxError("in_use", message, "Take `snapshot` out of that profile in sandbox.toml first.")
        snapshot_store.catalog.remove_name(record)
        with contextlib.suppress(SandboxError):  # the snapshot is deleted even so, and `prune` frees its space
            snapshot_store.collect_garbage(_GARBAGE_LOCK_TIMEOUT)
        return record

    async with call.reading():
        return describe(await to_thread_uncancellable(work), [])


async def fill_workspace(sandbox: Sandbox) -> None:
    """Give a new sandbox the workspace files of its snapshot, but only if its workspace is its own and is empty."""
    plan = sandbox.require_plan()
    base = sandbox.layer.base
    digest = base and base.about.workspace
    if not (base and digest):
        return
    if plan.workspace.shared or os.listdir(plan.workspace.path):
        sandbox.notices.show(
            f"{base.label} has a workspace, which `snapshot restore --workspace` would put here.", keep=True
        )
        return

    def work() -> None:
        blobs = sandbox.layers.snapshot_store.blobs
        target = saving.workspace_target(plan)
        with (
            translate_os_errors(),
            target.open() as directory,
            Transaction(directory, plan.folders.runtime_paths.state) as transaction,
        ):
            restore_files(blobs, blobs.manifest(digest), target, transaction)

    await to_thread_uncancellable(work)


def visible(call: Call) -> list[SnapshotRecord]:
    """Return the named snapshots that the caller may see. This blocks.

    The user sees all. A guest sees those of its workspace. An MCP client sees those of its sandboxes' workspaces, and
    any that were saved from a sandbox that it created.
    """
    principal = call.principal
    records = call.gateway.snapshot_store.named(principal.owner)
    if principal.role is Role.USER:
        return records
    folders = {sandbox.plan.workspace.path for sandbox in _usable_sandboxes(call) if sandbox.plan}
    if principal.agent and call.addressed:  # it may not carry one workspace's snapshot into another's sandbox
        folders = {call.addressed.require_plan().workspace.path}
    return [r for r in records if r.folder in folders or (principal.agent and r.agent == principal.agent)]


def check_lock(call: Call, record: SnapshotRecord) -> None:
    """Refuse to restore a snapshot from after `net lock` into an unlocked sandbox, unless the user asks.

    The snapshot may hold data that was opened only because the network had been given up.
    """
    if (
        record.about.locked
        and call.principal.role is not Role.USER
        and not call.sandbox.feature(Network).rule_overrides.locked
    ):
        hint = "Run `net lock` first, or restore it in a terminal with `jupyter sandbox snapshot restore`."
        raise SandboxError(
            "forbidden", f"{record.label} was saved after `net lock`, and this sandbox is not locked.", hint
        )


def describe(record: SnapshotRecord, uses: Sequence[StorageUse]) -> s.Snapshot:
    about = record.about
    return s.Snapshot(
        id=record.id,
        name=record.name or "",
        folder=wellformed(record.folder) or None,
        source=about.source,
        created=about.created,
        size=about.size,
        files=about.files,
        image=about.image,
        python=about.python,
        added=record.added,
        workspace=about.workspace is not None,
        variables=about.variables,
        unsaved=about.unsaved,
        used_by=sorted({use.name for use in uses if use.thing == record.id}),
    )


def _usable_sandboxes(call: Call) -> list[Sandbox]:
    sandboxes = list(call.gateway.sandboxes.values())
    return [sandbox for sandbox in sandboxes if not authorize(call.principal, s.SNAPSHOT_LIST, sandbox.target)]


def _is_first(snapshot_store: SnapshotStore, record: SnapshotRecord) -> bool:
    """Return True if no older snapshot has this one's name. A name in a profile means the oldest."""
    return next(other for other in snapshot_store.named(record.owner) if other.name == record.name).id == record.id


def _replacement_for(call: Call, done: str, record: SnapshotRecord, with_variables: bool) -> Replacement:
    compatibility.check_machine(record)
    layer = call.sandbox.layer
    image = call.sandbox.require_plan().settings.profile.image
    derived_from = layer.base_image or layer.image
    images = compatibility.image_for(record, image, derived_from, call.principal.role is Role.USER)
    return Replacement(
        done=done, base=record, image=images, loads_namespace=with_variables and record.about.variables is not None
    )


def _check_workspace(call: Call, record: SnapshotRecord, plan: Plan) -> None:
    if call.principal.role is not Role.USER:
        words = f"{call.sandbox.identity.name} {record.id} --workspace"
        hint = f"Run `jupyter sandbox snapshot restore {words}` in a terminal."
        raise SandboxError("forbidden", "Only you can restore the workspace.", hint)
    if record.about.workspace is None:
        raise SandboxError("bad_request", f"{record.label} was saved without its workspace.", "Leave `workspace` out.")
    if plan.workspace.mode == "ro":
        raise SandboxError(
            "read_only", "This sandbox's workspace is read-only.", "Restore it in one that may write there."
        )


def _find_checkpoint(sandbox: Sandbox, request: s.Undo) -> Checkpoint:
    if not sandbox.require_plan().settings.profile.checkpoints:
        hint = "Set `checkpoints = 5` in sandbox.toml, and restart the kernel."
        raise SandboxError("no_checkpoint", "This sandbox keeps no checkpoints.", hint)
    points = sandbox.feature(Checkpoints).earlier()
    wanted = points[: max(0, len(points) - request.steps + 1)]
    if request.cell is not None:
        wanted = [point for point in points if point.turn.number == request.cell]
    if not (wanted and wanted[-1].record):
        cells = ", ".join(str(point.turn.number) for point in points if point.record)
        hint = f"There are ones from before the cells {cells}." if cells else "Each cell that runs makes one."
        raise SandboxError("no_checkpoint", "There is no checkpoint from before that cell.", hint)
    return wanted[-1]


HANDLERS = [
    pair(s.SNAPSHOT_SAVE, save),
    pair(s.SNAPSHOT_RESTORE, restore),
    pair(s.SNAPSHOT_LIST, list_all),
    pair(s.SNAPSHOT_DELETE, delete),
    pair(s.UNDO, undo),
]
