"""Putting another box, with another layer or image, in the place of a sandbox's own.

The new box and its kernel start beside the old ones, which end only once all of that has worked.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ...aio import TaskSet, to_thread_uncancellable
from ...engines import Progress
from ...errors import SandboxError
from ...hostfs.errors import translate_os_errors
from ...hostfs.removal import empty_tree
from ...hostfs.transaction import KEPT_DAYS, Backup, Transaction
from ...planning import Plan
from ...store.snapshots import kept
from ...store.snapshots.catalog import SnapshotRecord
from ...store.snapshots.workspace import restore
from ...text import some_of
from ..box import compatibility
from ..box.boot import Started
from ..box.exits import BOX_WIPED
from ..box.layers import Layer
from ..kernels.process import KernelProcess
from ..snapshots import save

if TYPE_CHECKING:
    from .sandbox import Sandbox

_REPLY_GRACE = 0.1
_KEPT_AS_IT_WAS = (
    "Another notebook has been using this folder's kept packages, so they stay as they are. "
    "What this sandbox has from now on ends with it."
)


@dataclass
class Replacement:
    done: str
    """As in "The sandbox was …"."""
    base: SnapshotRecord | None = None
    """What the new layer begins as."""
    image: tuple[str | None, str | None] = None, None
    """As `Layer.image` and `Layer.base_image`."""
    same_files: bool = False
    """Keep the layer, and change only the image."""
    variables: bool = False
    """Have the next Python kernel load those in the layer."""
    workspace: bool = False
    as_shown: str | None = None
    """The token of a dry run of restoring the workspace."""
    wipe: bool = False
    """The old box then ends first."""
    undoes_since: float | None = None
    """For an undo, which must not take with it what another sandbox has put in the same volume."""
    then: Callable[[Plan], Awaitable[None]] | None = None
    """Called once it has happened, and before the next cell."""
    saved: str | None = None
    left: list[str] = field(default_factory=list)
    """These two tell what restoring the workspace did."""


async def replace_now(sandbox: "Sandbox", change: Replacement, progress: Progress, tasks: TaskSet) -> None:
    """A cell that is running fails. It goes on to the end even if the caller leaves."""

    async def work() -> SandboxError | None:
        with sandbox.relay.holding():
            return await _attempt(sandbox, change, progress, is_urgent=True)

    if failure := await asyncio.shield(tasks.spawn(work())):
        raise failure


def replace_after_cell(sandbox: "Sandbox", change: Replacement, tasks: TaskSet) -> None:
    """For a guest's call, which comes from what is about to end."""
    if sandbox.is_change_pending:
        raise SandboxError("sandbox_busy", "The sandbox is about to be replaced already.", "Ask in the next cell.")
    sandbox.is_change_pending, relay, layer = True, sandbox.relay, sandbox.layer
    stack = contextlib.ExitStack()
    stack.enter_context(relay.holding())
    ending = relay.hold_ending()

    async def work() -> None:
        failure = None
        with stack:
            try:
                if ending:
                    await ending.reached.wait()
                await asyncio.sleep(0 if ending and ending.messages else _REPLY_GRACE)
                if sandbox.layer is layer:  # or else the user has replaced it meanwhile
                    failure = await _attempt(sandbox, change, relay.notify, is_urgent=False)
            finally:
                sandbox.is_change_pending = False
                if sandbox.state != "destroyed":
                    await relay.end(ending, failure)
        if failure and not sandbox.notebook:
            sandbox.patrol.report(f"{failure.message} {failure.hint}")

    tasks.spawn(work())


async def _attempt(sandbox: "Sandbox", change: Replacement, progress: Progress, is_urgent: bool) -> SandboxError | None:
    async def work() -> None:
        if is_urgent:
            sandbox.giving_way.set()
        async with sandbox.saving, sandbox.changing:
            sandbox.giving_way.clear()
            await _Replacement(sandbox, change, progress).run()

    try:
        await sandbox.unless_destroyed(work())
    except SandboxError as error:
        return error
    return None


@dataclass
class _Replacement:
    sandbox: "Sandbox"
    change: Replacement
    progress: Progress
    _transaction: Transaction | None = None

    async def run(self) -> None:
        sandbox, old, earlier = self.sandbox, self.sandbox.layer, self.sandbox.plan
        assert earlier
        if self.change.wipe:
            await self._wipe(earlier)
        async with contextlib.AsyncExitStack() as undo:
            layer = await self._layer(undo)
            if self.change.workspace:
                await self._restore_workspace(earlier, undo)
            plan = await sandbox.plan_box(layer)
            undo.callback(plan.close)
            undo.push_async_callback(to_thread_uncancellable, sandbox.storage.detach_others, earlier.volumes)
            started = await self._box(earlier, plan, layer, undo)
            launch = await self._kernel(started, plan, layer, undo)
            if self._transaction and layer.volume:
                with translate_os_errors():
                    await to_thread_uncancellable(self._transaction.commit_with_volume, layer.folder.name)
            is_as_asked = await to_thread_uncancellable(sandbox.storage.adopt, layer, self.change.undoes_since)
            undo.pop_all()
        await self._finish(started, plan, launch)
        for note in () if is_as_asked else [_KEPT_AS_IT_WAS]:
            sandbox.patrol.report(note)
        if not self.change.same_files:
            if self.change.base and self.change.undoes_since is None and old.volume and layer.volume:
                await self._save_home_files(old, layer, plan)
            await self._discard(old)
            await to_thread_uncancellable(sandbox.storage.let_go_of_images)
        await to_thread_uncancellable(sandbox.storage.detach_others, plan.volumes)
        if self.change.then:
            await self.change.then(plan)

    async def _wipe(self, plan: Plan) -> None:
        if link := self.sandbox.link:
            link.end_with(BOX_WIPED)
            await link.stop()
        await self.sandbox.twoway.wipe()
        await to_thread_uncancellable(empty_tree, Path(plan.workspace.path))

    async def _layer(self, undo: contextlib.AsyncExitStack) -> Layer:
        if self.change.same_files:
            layer = dataclasses.replace(self.sandbox.layer)
        else:
            layer = await to_thread_uncancellable(self.sandbox.storage.successor, self.change.base)
            undo.push_async_callback(self._discard, layer)
        (layer.image, layer.base_image), layer.has_variables = self.change.image, self.change.variables
        return layer

    async def _save_home_files(self, old: Layer, new: Layer, plan: Plan) -> None:
        """Back up what a restore takes out of a home folder that was kept, since that may be the work of days."""
        saved = Backup(plan.folders.places.state / "replaced")
        try:
            with translate_os_errors():
                paths = await to_thread_uncancellable(kept.save_home_files, old.folder, new.folder, saved)
        except SandboxError as error:
            self.sandbox.patrol.report(f"The home folder's later files could not be backed up. {error.message}")
        else:
            if paths:
                self.sandbox.patrol.report(
                    f"The restore removed or replaced {some_of(paths)}. Copies are kept for {KEPT_DAYS} days in "
                    f"{saved.folder}."
                )

    async def _discard(self, layer: Layer) -> None:
        with contextlib.suppress(SandboxError):
            await self.sandbox.twoway.discard_layer(layer.folder)
        await to_thread_uncancellable(self.sandbox.storage.discard, layer)

    async def _restore_workspace(self, plan: Plan, undo: contextlib.AsyncExitStack) -> None:
        digest = self.change.base and self.change.base.about.workspace
        assert digest
        blobs, place = self.sandbox.storage.depot.blobs, save.place_of(plan)
        await self.sandbox.twoway.sync()
        with translate_os_errors():
            tree = place.open()
            self._transaction = transaction = Transaction(tree, plan.folders.places.state)
            undo.callback(tree.close)
            undo.push_async_callback(to_thread_uncancellable, transaction.end, False)
            self.change.left = await to_thread_uncancellable(
                lambda: restore(blobs, blobs.manifest(digest), place, transaction, as_shown=self.change.as_shown)
            )
        self.change.saved = str(transaction.backup.folder) if transaction.backup.folder.exists() else None
        await self.sandbox.twoway.sync()

    async def _box(self, earlier: Plan, plan: Plan, layer: Layer, undo: contextlib.AsyncExitStack) -> Started:
        sandbox, network = self.sandbox, self.sandbox.network
        await sandbox.services.insight.admit(sandbox, plan)
        undo.push_async_callback(network.adopt, earlier)
        await network.adopt(plan)
        started = await sandbox.start_box(plan, layer, self.progress, lambda: None)
        undo.push_async_callback(started.link.stop)
        await network.introduce(started.link)
        if self.change.base:
            await compatibility.check_box(self.change.base, started.link, plan, started.python)
        return started

    async def _kernel(
        self, started: Started, plan: Plan, layer: Layer, undo: contextlib.AsyncExitStack
    ) -> KernelProcess | None:
        if not ((notebook := self.sandbox.notebook) and notebook.is_alive):
            return None
        launch = undo.enter_context(contextlib.closing(KernelProcess(started.link, plan)))
        try:
            env = layer.resume(self.sandbox.relay.last_number) if plan.kernel.is_ipython else {}
            await launch.start(notebook.request.arguments, notebook.request.session_name, env)
        except SandboxError as error:
            hint = "Its variables may be the cause: a restore takes `--no-variables`. " * self.change.variables
            raise SandboxError(error.reason, error.message, f"{hint}The sandbox stays as it was.") from None
        return launch

    async def _finish(self, started: Started, plan: Plan, launch: KernelProcess | None) -> None:
        """From here on there is no way back, so a destroy waits for it."""

        async def work() -> None:
            if self._transaction:
                self._transaction.end(True)
                self._transaction.directory.close()
            if launch and (notebook := self.sandbox.notebook) and notebook.is_alive:
                await notebook.move_to(launch, f"The sandbox was {self.change.done} while this cell ran.")
            elif launch:
                launch.close()
            await self.sandbox.take_box(started, plan, self.progress)

        working = asyncio.ensure_future(work())
        try:
            await asyncio.shield(working)
        finally:
            await asyncio.wait([working])
