"""Methods for snapshots and volumes. Those that need no sandbox are static."""

import builtins
import os
from typing import Literal

from ..api import snapshots as s
from .base import AsyncBase, Base, alone, blocking, waiting

HostPath = str | os.PathLike[str]


class AsyncState(AsyncBase):
    async def snapshot_save(self, name: str, *, workspace: bool = False, variables: bool = False) -> s.Snapshot:
        """Save the home folder and installed packages; and if asked, the workspace and the kernel's variables."""
        return await self._call(s.SNAPSHOT_SAVE, name=name, workspace=workspace, variables=variables)

    async def snapshot_restore(
        self,
        name: str,
        *,
        workspace: bool = False,
        variables: bool = True,
        dry_run: bool = False,
        as_shown: str | None = None,
    ) -> s.RestoreResult:
        """Go back to a snapshot. All that runs ends. If it fails, nothing has changed.

        With `workspace`, `dry_run` only lists the files that would change, in the reply's `preview`. Pass its
        `token` as `as_shown` to restore only if those are still the files.
        """
        return await self._call(
            s.SNAPSHOT_RESTORE, name=name, workspace=workspace, variables=variables, dry_run=dry_run, as_shown=as_shown
        )

    async def undo(self, steps: int = 1, *, cell: int | None = None) -> s.UndoResult:
        """Go back to before an earlier cell of its notebook."""
        return await self._call(s.UNDO, steps=steps, cell=cell)

    @staticmethod
    async def snapshot_list(of: str | None = None) -> builtins.list[s.Snapshot]:
        """All yours, or those of one sandbox's workspace."""
        return (await alone(s.SNAPSHOT_LIST, of=of)).snapshots

    @staticmethod
    async def snapshot_delete(name: str) -> s.Snapshot:
        """Delete one that is not in use."""
        return await alone(s.SNAPSHOT_DELETE, name=name)

    @staticmethod
    async def snapshot_export(name: str, path: HostPath, *, overwrite: bool = False) -> s.ExportResult:
        """Write one to a file."""
        return await alone(s.SNAPSHOT_EXPORT, name=name, path=path, overwrite=overwrite)

    @staticmethod
    async def snapshot_import(path: HostPath, name: str | None = None, *, folder: HostPath | None = None) -> s.Snapshot:
        """Read one from a file. With `folder`, the notebooks there may restore it."""
        return await alone(s.SNAPSHOT_IMPORT, path=path, name=name, folder=folder)

    @staticmethod
    async def volume_create(
        name: str,
        *,
        capacity: str = "10GiB",
        snapshot: str | None = None,
        part: Literal["layer", "workspace"] = "layer",
    ) -> s.Volume:
        """Create a volume: empty, or with one part of a snapshot."""
        return await alone(s.VOLUME_CREATE, name=name, capacity=capacity, snapshot=snapshot, part=part)

    @staticmethod
    async def volume_list() -> builtins.list[s.Volume]:
        """All your volumes."""
        return (await alone(s.VOLUME_LIST)).volumes

    @staticmethod
    async def volume_delete(name: str) -> s.Volume:
        """Delete one that is not in use, with its files."""
        return await alone(s.VOLUME_DELETE, name=name)

    @staticmethod
    async def prune() -> s.PruneResult:
        """Free the space that no snapshot or volume needs."""
        return await alone(s.PRUNE)


class State(Base):
    snapshot_save = blocking(AsyncState.snapshot_save)
    snapshot_restore = blocking(AsyncState.snapshot_restore)
    undo = blocking(AsyncState.undo)
    snapshot_list = staticmethod(waiting(AsyncState.snapshot_list))
    snapshot_delete = staticmethod(waiting(AsyncState.snapshot_delete))
    snapshot_export = staticmethod(waiting(AsyncState.snapshot_export))
    snapshot_import = staticmethod(waiting(AsyncState.snapshot_import))
    volume_create = staticmethod(waiting(AsyncState.volume_create))
    volume_list = staticmethod(waiting(AsyncState.volume_list))
    volume_delete = staticmethod(waiting(AsyncState.volume_delete))
    prune = staticmethod(waiting(AsyncState.prune))
