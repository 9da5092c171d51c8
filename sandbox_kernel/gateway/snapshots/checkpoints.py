"""What `undo` goes back to: a nameless snapshot from before each of the latest cells."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...aio import Interrupted, run_until, to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.errors import translate_os_errors
from ...hostfs.safe_dir import FileStat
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
_TIDY_EVERY = 10


@dataclass(frozen=True)
class Checkpoint:
    turn: Execution
    """The cell that came after it."""
    record: SnapshotRecord | None
    """None if it could not be taken."""
    changed: Mapping[str, FileStat | None] | None
    """In review: the paths whose changes were waiting, each with how the real file was."""


class Checkpoints(Feature):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._all: list[Checkpoint] = []
        self._dropped = 0
        self.interrupted = asyncio.Event()

    def earlier(self) -> list[Checkpoint]:
        """Oldest first, without the one before the cell that is running."""
        most = self._sandbox.plan.settings.profile.checkpoints if self._sandbox.plan else 0
        return [point for point in self._all if point.turn is not self._sandbox.relay.turn][-most:] if most else []

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        if cell and not (cell.is_aside or cell.is_silent or cell.is_undo) and box.plan.settings.profile.checkpoints:
            await self._take(box, cell)

    async def _take(self, box: RunningBox, turn: Execution) -> None:
        """A failure is told, and the cell runs even so. An interrupt is raised, since it was meant for the cell."""
        sandbox, plan = self._sandbox, box.plan
        if not (notebook := sandbox.feature(Kernels).notebook):
            return
        record = changed = None
        self.interrupted.clear()
        try:
            async with contextlib.AsyncExitStack() as stack:
                dump = None
                if plan.kernel.is_ipython:
                    writing = namespace.dumped(notebook.run_first, box.files)
                    dump = await stack.enter_async_context(writing)
                changed = await to_thread_uncancellable(_pending, plan) if plan.workspace.mode == "review" else None
                ways = {str(folder) for path in changed or () for folder in PurePosixPath(path).parents}
                only = frozenset({*(changed or ()), *ways})
                order = save.SaveRequest(None, sandbox.layers.use(_PURPOSE), dump, bool(changed), only)
                record = await run_until(self._save(box, order), self.interrupted.wait())
        except (SandboxError, Interrupted) as error:
            if self.interrupted.is_set():
                raise SandboxError(
                    "interrupted", "It was interrupted during its checkpoint, and did not run."
                ) from None
            if sandbox.relay.turn is not turn:
                return
            sandbox.notices.show(f"This cell cannot be undone. {error}".replace("\n", " "))
        self._all.append(Checkpoint(turn, record, changed))
        await self._drop(self._all[: -plan.settings.profile.checkpoints - 1], now=record is None)

    async def forget_from(self, point: Checkpoint) -> None:
        await self._drop(self._all[self._all.index(point) :] if point in self._all else [])

    def put_files_back(self, point: Checkpoint, plan: Plan) -> list[str]:
        """Blocks. The same changes then wait for review as did then. Returns what the user should know.

        Where the real file has changed since, an old change would pass for one to the new file, so none is put back.
        """
        if point.changed is None or point.record is None or plan.workspace.mode != "review":
            return []
        blobs, state, place = self._sandbox.layers.snapshot_store.blobs, plan.folders.places.state, save.place_of(plan)
        with (
            translate_os_errors(),
            blobs.shared_lock(),
            _review(plan) as copy,
            Transaction(copy.files, state) as change,
        ):
            now = {found.path: found for found in copy.changes()}
            still = {path for path, real in point.changed.items() if copy.real_file(path) == real}
            later = [found for path, found in now.items() if path not in point.changed]
            reviews.discard_changes(copy, later, change.backup)
            wanted = blobs.manifest(digest) if (digest := point.record.about.workspace) else {}
            restore(blobs, wanted, place, change, still)
        notes = []
        if kept := [
            str(path.relative_to(change.backup.folder)) for path in change.backup.folder.rglob("*") if not path.is_dir()
        ]:
            names = some_of(sorted(kept))
            notes.append(f"Undone in the workspace: {names}. What they held is kept in {change.backup.folder}.")
        if moved := point.changed.keys() - still:
            notes.append(f"Not undone, since the real files have changed: {some_of(sorted(moved))}.")
        return notes

    async def _save(self, box: RunningBox, order: save.SaveRequest) -> SnapshotRecord:
        """The oldest make room for it."""
        while True:
            try:
                return await save.save(self._sandbox, box, order)
            except SandboxError as error:
                if error.reason not in ("quota_exceeded", "no_space") or not self._all:
                    raise
            await self._drop(self._all[:1], now=True)

    async def _drop(self, points: list[Checkpoint], now: bool = False) -> None:
        """Reclaiming their space means reading every manifest, so that is not done for each."""
        sandbox, snapshot_store = self._sandbox, self._sandbox.layers.snapshot_store
        self._all = [point for point in self._all if point not in points]
        with contextlib.suppress(SandboxError):
            for record in filter(None, (point.record for point in points)):
                await to_thread_uncancellable(snapshot_store.catalog.release, sandbox.identity.id, _PURPOSE, record.id)
                self._dropped += 1 + (record.added >> 24)
            if now or self._dropped >= _TIDY_EVERY:
                self._dropped = 0
                await to_thread_uncancellable(snapshot_store.collect_garbage)


def _review(plan: Plan) -> contextlib.AbstractContextManager[WorkspaceCopy]:
    return WorkspaceCopy.open(reviews.review_dir(plan.folders.places, plan.workspace.path), plan.workspace.path)


def _pending(plan: Plan) -> dict[str, FileStat | None]:
    with _review(plan) as copy:
        return {change.path: change.real for change in copy.changes()}
