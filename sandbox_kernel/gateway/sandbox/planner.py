"""Building one sandbox's plans, and recording its write access before its guest runs."""

import asyncio
import functools
import secrets
from pathlib import Path
from typing import TextIO

import msgspec

from ... import planning
from ...aio import to_thread_uncancellable
from ...api.lifecycle import CreateSandbox
from ...api.paths import RuntimePaths
from ...engines import EngineRegistry
from ...hostfs import reviews
from ...hostfs.symlinks import open_write_window
from ...planning import Plan, PreviousPlan, SandboxFolders, Workspace
from ...policy.settings import Settings
from ...store.relocation import known_folders
from ...store.store import Store
from ...store.write_history import GuestWriteHistory
from ..box.layers import Layer, LayerStore
from ..box.orphans import own_folder


def new_id() -> str:
    return secrets.token_hex(4)


def folders_for(runtime_paths: RuntimePaths, gateway_folder: Path, id: str, kept_as: str | None) -> SandboxFolders:
    """Choose a sandbox's folders. Its own workspace outlasts it only with a name to find it by, given as `kept_as`."""
    scratch = own_folder(runtime_paths, id) / "workspace"
    own_workspace = runtime_paths.state / "workspaces" / kept_as if kept_as else scratch / "own"
    return SandboxFolders(runtime_paths, scratch, gateway_folder / id, own_workspace)


class Planner:
    """Holds what a sandbox's plans are made from, and calls `planning` with it."""

    def __init__(
        self, request: CreateSandbox, names: list[str], folders: SandboxFolders, store: Store, engines: EngineRegistry
    ) -> None:
        """`names` are all the names that refer to the sandbox, with its id first."""
        self.request = request
        self.caller = request.caller
        """The client whose environment and secrets the next plan uses. A restart brings a new one."""
        self.latest_settings: Settings | None = None
        """The last settings that could be read, which a plan falls back on. The network keeps them up to date."""
        self.folders = folders
        self._names = names
        self._store = store
        self._engines = engines
        self._known_folders = known_folders(folders.runtime_paths)
        self._reviews: dict[str, TextIO] = {}
        """For each reviewed folder, the open file that marks its private copy as in use."""

    def work_in(self, folder: str) -> None:
        """Have the next plan choose its workspace for this folder."""
        self.request = msgspec.structs.replace(self.request, workspace=folder)

    async def plan(self, previous: Plan | None, layers: LayerStore, layer: Layer | None, moved_to: str | None) -> Plan:
        """Make a plan, which the caller must close. With no `layer`, it is for the layer that the sandbox has."""
        past = PreviousPlan(previous, self.latest_settings or previous.settings, moved_to) if previous else None
        return await to_thread_uncancellable(self._plan, past, layers, layer)

    async def finish(self) -> list[str]:
        """Leave the reviews, after the last box has gone. Return reminders of the changes that wait there."""
        reminders = []
        for folder, in_use in self._reviews.items():
            in_use.close()
            reminders += await asyncio.to_thread(reviews.reminders, self.folders.runtime_paths, folder)
        return reminders

    def _plan(self, past: PreviousPlan | None, layers: LayerStore, layer: Layer | None) -> Plan:
        def image_override() -> dict[str, str]:
            chosen = layer or layers.layer
            return {"image": chosen.image} if chosen and chosen.image else {}

        def make() -> Plan:
            request = msgspec.structs.replace(self.request, overrides=self.request.overrides | image_override())
            provide = functools.partial(layers.provide, request, layer)
            follow = functools.partial(self._follow_records, past.plan.workspace if past else None)
            return planning.make_plan(
                request, self.caller, self.folders, self._store, self._engines, past, self._join_review, provide, follow
            )

        override = image_override()
        plan = make()
        if image_override() != override:  # planning found a snapshot, through the workspace, that has another image
            plan.close()
            plan = make()
        open_write_window(GuestWriteHistory(self._store), self._names[0], plan.exposed, plan.off_limits)
        if plan.workspace.shared and not plan.workspace.seen_at:
            self.work_in(plan.workspace.wanted)
        return plan

    def _follow_records(self, previous: Workspace | None, workspace: Workspace) -> None:
        """Move what is remembered for a folder to the workspace's present path.

        A folder that has replaced the sandbox's workspace inherits what was remembered for that one.
        """
        if not workspace.shared:
            return
        known = self._known_folders
        was_replaced = previous and previous.inode != workspace.inode and previous.guest_path == workspace.path
        if previous and previous.shared and was_replaced:
            known.move(previous.path, workspace.path)
        if workspace.alias:
            known.follow_symlink(workspace.alias)
        known.follow(workspace.path + workspace.subfolder)
        if previous and previous.inode == workspace.inode and previous.path != workspace.path:
            known.move(previous.path, workspace.path)  # `follow` needs creation times, which some file systems lack

    def _join_review(self, folder: str) -> None:
        if folder not in self._reviews:
            self._reviews[folder] = reviews.join_review(self.folders.runtime_paths, folder, self._names)
