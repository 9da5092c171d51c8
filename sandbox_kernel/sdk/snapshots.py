"""Methods for snapshots and volumes. Those that need no sandbox are static."""

import builtins
from typing import Literal

from ..api import snapshots as s
from .base import AsyncBase, Base, HostPath, blocking, blocking_static, call_once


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
        return (await call_once(s.SNAPSHOT_LIST, of=of)).snapshots

    @staticmethod
    async def snapshot_delete(name: str) -> s.Snapshot:
        """Delete one that is not in use."""
        return await call_once(s.SNAPSHOT_DELETE, name=name)

    @staticmethod
    async def snapshot_export(name: str, path: HostPath, *, overwrite: bool = False) -> s.ExportResult:
        """Write one to a file."""
        return await call_once(s.SNAPSHOT_EXPORT, name=name, path=path, overwrite=overwrite)

    @staticmethod
    async def snapshot_import(path: HostPath, name: str | None = None, *, folder: HostPath | None = None) -> s.Snapshot:
        """Read one from a file. With `folder`, the notebooks there may restore it."""
        return await call_once(s.SNAPSHOT_IMPORT, path=path, name=name, folder=folder)

    @staticmethod
    async def volume_create(
        name: str,
        *,
        capacity: str = "10GiB",
        snapshot: str | None = None,
        part: Literal["layer", "workspace"] = "layer",
    ) -> s.Volume:
        """Create a volume: empty, or with one part of a snapshot."""
        return await call_once(s.VOLUME_CREATE, name=name, capacity=capacity, snapshot=snapshot, part=part)

    @staticmethod
    async def volume_list() -> builtins.list[s.Volume]:
        """All your volumes."""
        return (await call_once(s.VOLUME_LIST)).volumes

    @staticmethod
    async def volume_delete(name: str) -> s.Volume:
        """Delete one that is not in use, with its files."""
        return await call_once(s.VOLUME_DELETE, name=name)

    @staticmethod
    async def prune() -> s.PruneResult:
        """Free the space that no snapshot or volume needs."""
        return await call_once(s.PRUNE)


class State(Base):
    snapshot_save = blocking(AsyncState.snapshot_save)
    snapshot_restore = blocking(AsyncState.snapshot_restore)
    undo = blocking(AsyncState.undo)
    snapshot_list = staticmethod(blocking_static(AsyncState.snapshot_list))
    snapshot_delete = staticmethod(blocking_static(AsyncState.snapshot_delete))
    snapshot_export = staticmethod(blocking_static(AsyncState.snapshot_export))
    snapshot_import = staticmethod(blocking_static(AsyncState.snapshot_import))
    volume_create = staticmethod(blocking_static(AsyncState.volume_create))
    volume_list = staticmethod(blocking_static(AsyncState.volume_list))
    volume_delete = staticmethod(blocking_static(AsyncState.volume_delete))
    prune = staticmethod(blocking_static(AsyncState.prune))
