"""The checkpoints that `undo` goes back to. Each is a snapshot with no name, taken before one of the latest cells."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...aio import Interrupted, run_until, to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.safe_dir import FileStat, translate_os_errors
from ...hostfs.transaction import Transaction
from ...hostfs.workspace_copy import WorkspaceCopy
from ...planning import Plan
from ...store.snapshots.catalog import SnapshotRecord
from ...store.snapshots.workspace import restore
from ...text import some_of
from ..box.boot import RunningBox
from ..kernels import namespace
from ..kernels.notebook import Kernels
from ..relay import Execution
from ..sandbox.feature import Feature
from ..sandbox.sandbox import Sandbox
from . import save

_PURPOSE = "checkpoint"
_COLLECT_EVERY = 10
"""Garbage is collected after this many dropped checkpoints. Each 16 MiB that one added counts as another."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    turn: Execution
    """The cell that ran after the checkpoint."""
    record: SnapshotRecord | None
    """None if the snapshot could not be taken."""
    changed: Mapping[str, FileStat | None] | None
    """For a workspace in review: each path with a pending change, and the stat of its real file."""


class Checkpoints(Feature):
    """Takes a checkpoint before each cell of one sandbox, if the `checkpoints` setting asks for that."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._checkpoints: list[Checkpoint] = []
        self._dropped = 0
        self.interrupted = asyncio.Event()
        """Set this when the user interrupts the kernel. It cancels the checkpoint that is being taken."""

    def earlier(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first, without the one for the cell that is running."""
        limit = self._sandbox.plan.settings.profile.checkpoints if self._sandbox.plan else 0
        return (
            [point for point in self._checkpoints if point.turn is not self._sandbox.relay.execution][-limit:]
            if limit
            else []
        )

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        if cell and not (cell.is_external or cell.is_silent or cell.is_undo) and box.plan.settings.profile.checkpoints:
            await self._take(box, cell)

    async def _take(self, box: RunningBox, turn: Execution) -> None:
        """Take a checkpoint. After a failure the cell still runs, with a notice. After an interrupt it does not."""
        sandbox = self._sandbox
        plan = box.plan
        notebook = sandbox.feature(Kernels).notebook
        if not notebook:
            return
        record = None
        changed = None
        self.interrupted.clear()
        try:
            async with contextlib.AsyncExitStack() as stack:
                dump = None
                if plan.kernel.is_ipython:
                    dump = await stack.enter_async_context(namespace.dumped(notebook.run_first, box.files))
                if plan.workspace.mode == "review":
                    changed = await to_thread_uncancellable(_pending_changes, plan)
                parents = {str(folder) for path in changed or () for folder in PurePosixPath(path).parents}
                only = frozenset({*(changed or ()), *parents})
                request = save.SaveRequest(None, sandbox.layers.use(_PURPOSE), dump, bool(changed), only)
                record = await run_until(self._save(box, request), self.interrupted.wait())
        except (SandboxError, Interrupted) as error:
            if self.interrupted.is_set():
                raise SandboxError(
                    "interrupted", "It was interrupted during its checkpoint, and did not run."
                ) from None
            if sandbox.relay.execution is not turn:
                return
            log.debug("No checkpoint was taken before cell %s: %r", turn.number, error)
            sandbox.notices.show(f"This cell cannot be undone. {error}".replace("\n", " "))
        self._checkpoints.append(Checkpoint(turn, record, changed))
        await self._drop(self._checkpoints[: -plan.settings.profile.checkpoints - 1], now=record is None)

    async def forget_from(self, point: Checkpoint) -> None:
        """Drop a checkpoint and all later ones."""
        await self._drop(self._checkpoints[self._checkpoints.index(point) :] if point in self._checkpoints else [])

    def put_files_back(self, point: Checkpoint, plan: Plan) -> list[str]:
        """Give a workspace in review the pending changes that it had at `point`. Return notices. This blocks.

        If a real file has changed since, its old change is not put back, because it would pass for a change to the
        new file.
        """
        if point.changed is None or point.record is None or plan.workspace.mode != "review":
            return []
        blobs = self._sandbox.layers.snapshot_store.blobs
        target = save.workspace_target(plan)
        with (
            translate_os_errors(),
            blobs.shared_lock(),
            _open_review(plan) as copy,
            Transaction(copy.files, plan.folders.runtime_paths.state) as transaction,
        ):
            later = [change for change in copy.changes() if change.path not in point.changed]
            restorable = {path for path, real in point.changed.items() if copy.real_file(path) == real}
            reviews.discard_changes(copy, later, transaction.backup)
            digest = point.record.about.workspace
            restore(blobs, blobs.manifest(digest) if digest else {}, target, transaction, restorable)
        notices = []
        backup = transaction.backup.folder
        if undone := sorted(str(path.relative_to(backup)) for path in backup.rglob("*") if not path.is_dir()):
            notices.append(f"Undone in the workspace: {some_of(undone)}. What they held is kept in {backup}.")
        if not_undone := sorted(point.changed.keys() - restorable):
            notices.append(f"Not undone, since the real files have changed: {some_of(not_undone)}.")
        return notices

    async def _save(self, box: RunningBox, request: save.SaveRequest) -> SnapshotRecord:
        """Save a snapshot. While it does not fit, drop the oldest checkpoint and try again."""
        while True:
            try:
                return await save.save(self._sandbox, box, request)
            except SandboxError as error:
                if error.reason not in ("quota_exceeded", "no_space") or not self._checkpoints:
                    raise
            log.debug("Dropping the oldest checkpoint to make room")
            await self._drop(self._checkpoints[:1], now=True)

    async def _drop(self, points: list[Checkpoint], now: bool = False) -> None:
        """Release checkpoints. Freeing their space reads every manifest, so without `now` that is done in batches."""
        sandbox = self._sandbox
        snapshot_store = sandbox.layers.snapshot_store
        self._checkpoints = [point for point in self._checkpoints if point not in points]
        with contextlib.suppress(SandboxError):
            for record in filter(None, (point.record for point in points)):
                await to_thread_uncancellable(snapshot_store.catalog.release, sandbox.identity.id, _PURPOSE, record.id)
                self._dropped += 1 + (record.added >> 24)
            if now or self._dropped >= _COLLECT_EVERY:
                self._dropped = 0
                await to_thread_uncancellable(snapshot_store.collect_garbage)


def _open_review(plan: Plan) -> contextlib.AbstractContextManager[WorkspaceCopy]:
    return WorkspaceCopy.open(reviews.review_dir(plan.folders.runtime_paths, plan.workspace.path), plan.workspace.path)


def _pending_changes(plan: Plan) -> dict[str, FileStat | None]:
    with _open_review(plan) as copy:
        return {change.path: change.real for change in copy.changes()}
