"""SDK methods for snapshots and volumes. Those that need no sandbox are static."""

from typing import Literal

from ..api import snapshots as s
from .base import AsyncBase, Base, HostPath, blocking, blocking_static, call_once


class AsyncSnapshots(AsyncBase):
    async def snapshot_save(self, name: str, *, workspace: bool = False, variables: bool = False) -> s.Snapshot:
        """Save the sandbox's home folder and installed packages, and return the snapshot.

        - `name`: letters, digits, dots, hyphens and underscores.
        - `workspace`: also save the workspace's files.
        - `variables`: also save the Python kernel's variables, imports, functions and classes. The result's `unsaved`
          lists any that could not be saved.

        Raises `name_taken` if a snapshot has that name.
        """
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
        """Restore a snapshot. Everything that runs in the sandbox ends. If the restore fails, nothing changes.

        - `name`: the snapshot's name or id.
        - `workspace`: also restore the workspace's files. Files that this replaces are saved first.
        - `variables`: load the snapshot's variables, if it has any.
        - `dry_run`: with `workspace`, change nothing, and list the files that would change in the result's `preview`.
        - `as_shown`: the `token` of that preview. If other files would change, nothing is restored and `changed` is
          raised.

        Raises `no_snapshot`, or `incompatible` if the snapshot does not fit this sandbox.
        """
        return await self._call(
            s.SNAPSHOT_RESTORE, name=name, workspace=workspace, variables=variables, dry_run=dry_run, as_shown=as_shown
        )

    async def undo(self, steps: int = 1, *, cell: int | None = None) -> s.UndoResult:
        """Put the sandbox back to its state before an earlier cell of its notebook.

        - `steps`: how many cells to go back.
        - `cell`: instead, go back to before the cell with this number.

        Raises `no_checkpoint` if the profile keeps no checkpoints, or there is none for that cell.
        """
        return await self._call(s.UNDO, steps=steps, cell=cell)

    @staticmethod
    async def snapshot_list(of: str | None = None) -> list[s.Snapshot]:
        """Return all your snapshots. With `of`, return only those of that sandbox's workspace."""
        return (await call_once(s.SNAPSHOT_LIST, of=of)).snapshots

    @staticmethod
    async def snapshot_delete(name: str) -> s.Snapshot:
        """Delete a snapshot by its name or id, and return it. Raises `no_snapshot` or `in_use`."""
        return await call_once(s.SNAPSHOT_DELETE, name=name)

    @staticmethod
    async def snapshot_export(name: str, path: HostPath, *, overwrite: bool = False) -> s.ExportResult:
        """Write a snapshot to a file on this machine, and return the file's path and size.

        - `name`: the snapshot's name or id.
        - `path`: the file to write.
        - `overwrite`: replace the file if it exists.

        Raises `no_snapshot` if there is no such snapshot.
        """
        return await call_once(s.SNAPSHOT_EXPORT, name=name, path=path, overwrite=overwrite)

    @staticmethod
    async def snapshot_import(path: HostPath, name: str | None = None, *, folder: HostPath | None = None) -> s.Snapshot:
        """Read a snapshot from a file that `snapshot_export` wrote, and return it.

        - `path`: the file on this machine.
        - `name`: the default is the name that it was exported with.
        - `folder`: a workspace whose notebooks may restore it.

        Raises `bad_archive` if the file is damaged or is not a snapshot, or `name_taken`.
        """
        return await call_once(s.SNAPSHOT_IMPORT, path=path, name=name, folder=folder)

    @staticmethod
    async def volume_create(
        name: str,
        *,
        capacity: str = "10GiB",
        snapshot: str | None = None,
        part: Literal["layer", "workspace"] = "layer",
    ) -> s.Volume:
        """Create and return a volume: a lasting folder that `create` can attach to any sandbox.

        - `name`: letters, digits, dots, hyphens and underscores.
        - `capacity`: how much it may hold.
        - `snapshot`: fill it with files from this snapshot. By default it is empty.
        - `part`: which of the snapshot's files: `"layer"` for the home folder and packages, or `"workspace"`.

        Raises `name_taken` if a volume has that name.
        """
        return await call_once(s.VOLUME_CREATE, name=name, capacity=capacity, snapshot=snapshot, part=part)

    @staticmethod
    async def volume_list() -> list[s.Volume]:
        """Return all your volumes."""
        return (await call_once(s.VOLUME_LIST)).volumes

    @staticmethod
    async def volume_delete(name: str) -> s.Volume:
        """Delete a volume with its files, and return it. Raises `no_volume` or `in_use`."""
        return await call_once(s.VOLUME_DELETE, name=name)

    @staticmethod
    async def prune() -> s.PruneResult:
        """Free the disk space that no sandbox, snapshot or volume needs, and return how much was `freed`."""
        return await call_once(s.PRUNE)


class Snapshots(Base):
    snapshot_save = blocking(AsyncSnapshots.snapshot_save)
    snapshot_restore = blocking(AsyncSnapshots.snapshot_restore)
    undo = blocking(AsyncSnapshots.undo)
    snapshot_list = blocking_static(AsyncSnapshots.snapshot_list)
    snapshot_delete = blocking_static(AsyncSnapshots.snapshot_delete)
    snapshot_export = blocking_static(AsyncSnapshots.snapshot_export)
    snapshot_import = blocking_static(AsyncSnapshots.snapshot_import)
    volume_create = blocking_static(AsyncSnapshots.volume_create)
    volume_list = blocking_static(AsyncSnapshots.volume_list)
    volume_delete = blocking_static(AsyncSnapshots.volume_delete)
    prune = blocking_static(AsyncSnapshots.prune)
