"""Telling sandboxes when Jupyter moves a notebook or renames a folder."""

import asyncio
import contextlib
import os
from typing import Any

from jupyter_core.utils import ensure_async

from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.provisioner import SandboxProvisioner
from sandbox_kernel.store.folder_move import FolderMove
from sandbox_kernel.store.relocation import known_folders

from .root_dir import root_of

_CONTENTS_EVENTS = "https://events.jupyter.org/jupyter_server/contents_service/v1"


def follow_moves(server: Any) -> None:
    """Make kernels and stored records follow the notebooks and folders that Jupyter moves."""
    paths = RuntimePaths.locate()
    folders = known_folders(paths)
    sessions = server.session_manager
    kernels = server.kernel_manager
    update_session = sessions.update_session
    # This makes a session's update wait until the sandboxes know of an earlier rename. Jupyter awaits no event.
    telling = asyncio.Lock()

    async def update(session_id: str, **changes: Any) -> None:
        """Follow a notebook's new path, unless the kernel was started for a notebook in another folder."""
        before = await ensure_async(sessions.get_session(session_id=session_id))
        await update_session(session_id, **changes)
        provisioner = provisioners().get(before["kernel"]["id"])
        if provisioner and changes.get("path") and "kernel_id" not in changes:
            old = os.path.abspath(kernels.cwd_for_path(before["path"]))
            new = os.path.abspath(kernels.cwd_for_path(changes["path"]))
            async with telling:
                folder = provisioner.folder or ""
                if folder != new and (folder == old or not os.path.isdir(folder)):
                    await provisioner.move_to(new)

    async def on_contents_event(logger: Any, schema_id: str, data: dict[str, Any]) -> None:
        if data["action"] != "rename":
            return
        root = root_of(server, server.contents_manager)
        old = os.path.abspath(os.path.join(root, data["source_path"].strip("/")))
        new = os.path.abspath(os.path.join(root, data["path"].strip("/")))
        move = FolderMove(old, new)
        if os.path.isdir(new) and not os.path.islink(new) and paths.state.exists():
            async with telling:
                for provisioner in provisioners().values():
                    if provisioner.folder and (folder := move.apply(provisioner.folder)) != provisioner.folder:
                        await provisioner.move_to(folder)
            # Record the move now: a folder that went to another disk cannot be recognised later.
            # A damaged store is reported elsewhere.
            with contextlib.suppress(SandboxError):
                await asyncio.to_thread(folders.move, os.path.realpath(old), os.path.realpath(new))

    def provisioners() -> dict[str, SandboxProvisioner]:
        found = {id: kernels.get_kernel(id).provisioner for id in kernels.list_kernel_ids()}
        return {id: provisioner for id, provisioner in found.items() if isinstance(provisioner, SandboxProvisioner)}

    sessions.update_session = update
    server.event_logger.add_listener(schema_id=_CONTENTS_EVENTS, listener=on_contents_event)
