"""The description of a reset, a restore or a change of image, and the steps that exchange the layer for it."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs.safe_dir import translate_os_errors
from ...hostfs.transaction import KEPT_DAYS, Backup, Transaction
from ...planning import Plan, layer_volume
from ...store.snapshots import kept
from ...store.snapshots.catalog import SnapshotRecord
from ...text import some_of
from ..box.boot import Booter
from ..box.layers import Layer, LayerStore
from .notices import Notices

_VOLUME_UNCHANGED = (
    "Another notebook has been using this folder's kept packages, so they stay as they are. "
    "What this sandbox has from now on ends with it."
)


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """A new box, with another layer or image, that is to take the place of a sandbox's box.

    The callbacks run in the sandbox's owner task, so they must not ask the sandbox for a box.
    """

    done: str
    """The words that complete "The sandbox was", such as "reset"."""
    base: SnapshotRecord | None = None
    """The snapshot that the new layer starts from. None gives an empty layer."""
    image: tuple[str | None, str | None] = None, None
    """The new values of `Layer.image` and `Layer.base_image`."""
    keeps_files: bool = False
    """True to keep the layer's files, and change only the image."""
    loads_namespace: bool = False
    """True if the next Python kernel is to load the variables that were saved in the layer."""
    undoes_since: float | None = None
    """For an undo, the time of its checkpoint. What another sandbox has put in the same volume since then is kept."""
    wipe_workspace: Callable[[], Awaitable[None]] | None = None
    """Empties the workspace. With this, the old box ends first, even if the new one then fails to start."""
    restore_workspace: Callable[[Plan, AsyncExitStack], Awaitable[Transaction]] | None = None
    """Changes the workspace in a transaction that it leaves open. It puts the rollback on the given stack."""
    afterwards: tuple[Callable[[Plan], Awaitable[None]], ...] = ()
    """Called in order once the new box is in place, and before the next cell or command."""


class LayerExchange:
    """The storage steps of one replacement, in the order of its methods. The old layer is whole until `commit`."""

    def __init__(self, replacement: Replacement, layers: LayerStore, booter: Booter, notices: Notices) -> None:
        assert layers.layer
        self._replacement = replacement
        self._layers = layers
        self._booter = booter
        self._notices = notices
        self._old = self._new = layers.layer
        self._transaction: Transaction | None = None

    async def prepare(self, plan: Plan, undo: AsyncExitStack) -> Layer:
        """Create the new layer and change the workspace, and put on `undo` how to take both back."""
        replacement = self._replacement
        if replacement.keeps_files:
            self._new = dataclasses.replace(self._old)
        else:
            self._new = await to_thread_uncancellable(self._layers.create_replacement, replacement.base)
            undo.push_async_callback(self._discard, self._new)
        self._new.image, self._new.base_image = replacement.image
        self._new.has_namespace = replacement.loads_namespace
        if replacement.restore_workspace:
            self._transaction = await replacement.restore_workspace(plan, undo)
        return self._new

    async def commit(self) -> None:
        """Make the new layer the sandbox's own. If this raises, the old layer is still in place."""
        transaction = self._transaction
        if transaction and self._new.volume:
            with translate_os_errors():
                await to_thread_uncancellable(transaction.commit_with_volume, self._new.folder.name)
        if not await to_thread_uncancellable(self._layers.adopt, self._new, self._replacement.undoes_since):
            self._notices.show(_VOLUME_UNCHANGED, keep=True)

    def keep_workspace(self) -> None:
        """End the workspace's transaction, keeping its changes."""
        if self._transaction:
            self._transaction.end(True)
            self._transaction.directory.close()

    async def discard_old_layer(self, plan: Plan) -> None:
        """Remove the old layer. The old box must have ended."""
        replacement = self._replacement
        if replacement.keeps_files:
            return
        is_restore = replacement.base and replacement.undoes_since is None
        if is_restore and self._old.volume and self._new.volume:
            await self._back_up_home_files(plan)
        await self._discard(self._old)
        await to_thread_uncancellable(self._layers.release_other_images)

    async def _back_up_home_files(self, plan: Plan) -> None:
        """Back up what a restore takes out of a kept home folder, since that may be the work of days."""
        backup = Backup(plan.folders.runtime_paths.state / "replaced")
        try:
            with translate_os_errors():
                paths = await to_thread_uncancellable(kept.save_home_files, self._old.folder, self._new.folder, backup)
        except SandboxError as error:
            self._notices.show(f"The home folder's later files could not be backed up. {error.message}", keep=True)
            return
        if paths:
            copies = f"Copies are kept for {KEPT_DAYS} days in {backup.folder}."
            self._notices.show(f"The restore removed or replaced {some_of(paths)}. {copies}", keep=True)

    async def _discard(self, layer: Layer) -> None:
        with contextlib.suppress(SandboxError):  # the volume then goes with the sandbox
            await self._booter.discard_volumes([layer_volume(layer.folder)])
        await to_thread_uncancellable(self._layers.discard, layer)
