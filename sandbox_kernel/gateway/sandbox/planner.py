"""One sandbox's way to `planning/`: its names and folders, and the records that must exist before its guest runs."""

import asyncio
import functools
import secrets
from pathlib import Path
from typing import TextIO

import msgspec

from ... import planning
from ...aio import to_thread_uncancellable
from ...api.lifecycle import CreateSandbox
from ...api.messages import Caller
from ...api.paths import RuntimePaths
from ...engines import EngineRegistry
from ...hostfs import reviews
from ...hostfs.user_symlinks import open_write_window
from ...store.relocation import known_folders
from ...store.store import Store
from ...store.write_history import GuestWriteHistory
from ..box.layers import Layer, LayerStore
from ..box.orphans import own_folder


def new_id() -> str:
    return secrets.token_hex(4)


def default_name(request: CreateSandbox, id: str) -> str:
    return f"{'kernel' if request.kernel_id else 'sandbox'}-{id}"


def folders_for(places: RuntimePaths, gateway: Path, id: str, kept_as: str | None) -> planning.SandboxFolders:
    """Its own workspace is kept only under a name, since nobody could ask for it again without one."""
    scratch = own_folder(places, id) / "workspace"
    own_workspace = places.state / "workspaces" / kept_as if kept_as else scratch / "own"
    return planning.SandboxFolders(places, scratch, gateway / id, own_workspace)


class Planner:
    def __init__(
        self,
        request: CreateSandbox,
        names: list[str],
        folders: planning.SandboxFolders,
        store: Store,
        engines: EngineRegistry,
    ) -> None:
        """`names` are all that the sandbox goes by, its id first."""
        self.request, self._names, self.folders, self._store = request, names, folders, store
        self._engines = engines
        self._known = known_folders(folders.places)
        self._reviews: dict[str, TextIO] = {}

    def work_in(self, folder: str) -> None:
        """Have the next plan choose its workspace for this folder."""
        self.request = msgspec.structs.replace(self.request, workspace=folder)

    async def plan(
        self, caller: Caller, past: planning.PreviousPlan | None, storage: LayerStore, layer: Layer | None = None
    ) -> planning.Plan:
        """With no `layer`, for the one that the sandbox has."""
        return await to_thread_uncancellable(self._plan, caller, past, storage, layer)

    async def finish(self) -> list[str]:
        """Call it once the guest has gone. Returns what the user should know."""
        notes = []
        for folder, in_use in self._reviews.items():
            in_use.close()
            notes += await asyncio.to_thread(reviews.reminders, self.folders.places, folder)
        return notes

    def _plan(
        self, caller: Caller, past: planning.PreviousPlan | None, storage: LayerStore, layer: Layer | None
    ) -> planning.Plan:
        def image() -> dict[str, str]:
            return {"image": found.image} if (found := layer or storage.layer) and found.image else {}

        def make() -> planning.Plan:
            request = msgspec.structs.replace(self.request, overrides=self.request.overrides | image())
            provide = functools.partial(storage.provide, request, layer)
            follow = functools.partial(self._follow, past.plan.workspace if past else None)
            return planning.make_plan(
                request, caller, self.folders, self._store, self._engines, past, self._join_review, provide, follow
            )

        before, plan = image(), make()
        if image() != before:  # a snapshot, which only the workspace could lead to, has another
            plan.close()
            plan = make()
        open_write_window(GuestWriteHistory(self._store), self._names[0], plan.exposed, plan.off_limits)
        if plan.workspace.shared and not plan.workspace.seen_at:
            self.work_in(plan.workspace.wanted)
        return plan

    def _follow(self, earlier: planning.Workspace | None, space: planning.Workspace) -> None:
        """Bring the workspace what is remembered for it. A folder that replaces a sandbox's own inherits that one's."""
        if not space.shared:
            return
        if earlier and earlier.shared and earlier.inode != space.inode and earlier.guest_path == space.path:
            self._known.move(earlier.path, space.path)
        if space.alias:
            self._known.follow_symlink(space.alias)
        self._known.follow(space.path + space.subfolder)
        if earlier and earlier.inode == space.inode and earlier.path != space.path:
            self._known.move(earlier.path, space.path)  # its file system may keep no creation times to go by

    def _join_review(self, folder: str) -> None:
        if folder not in self._reviews:
            self._reviews[folder] = reviews.join_review(self.folders.places, folder, self._names)
