"""Keeping a running sandbox on the right files when the host moves or replaces what it has mounted.

A mount follows a folder, and not its path. So there are two cases:

- The workspace has been renamed or moved. The box goes on undisturbed, and shows it where it did. Only the plan is made
  again, so that the gateway's protection and records follow it.
- A path that the box shows now leads to another file or folder. A file is mounted again. For a folder, or where that
  cannot be done, the box is replaced before the next cell or command, and the kernel's variables are carried over.
"""

import asyncio
import contextlib
import logging
import operator
import os
import stat
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...aio import TaskSet, to_thread_uncancellable
from ...api.telemetry import HealthWarning
from ...engines import Box, Progress
from ...engines.poller import POLLER, Watch
from ...errors import SandboxError
from ...hostfs.write_history import Inode
from ...planning import PinnedPath, Plan
from ...planning.pins import inode_at
from ...policy.folders import within
from ...text import printable
from ..box.boot import RunningBox
from ..kernels import namespace
from ..kernels.notebook import Kernels
from ..sandbox.feature import Feature
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox

log = logging.getLogger(__name__)

_layer_locks: "weakref.WeakValueDictionary[Path, asyncio.Lock]" = weakref.WeakValueDictionary()
"""Notebooks that share a layer pass their variables on through the same file in it, so they take turns."""


class MoveFollower(Feature):
    """Watches the host paths that one sandbox's box has mounted."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._notebook_folder: str | None = None
        """Where the notebook has been moved to, if that is not the workspace."""
        self._expected: dict[str, Inode | None] = {}
        """For each watched path, the inode that it had when it was last dealt with."""
        self._needs_new_box = False
        """True if the workspace has moved in a way that the running box cannot follow."""
        self._remounting = asyncio.Lock()
        self._tasks = TaskSet()

    @property
    def has_changes(self) -> bool:
        """True if the box no longer shows what the host has at the mounted paths."""
        return self._needs_new_box or bool(self._changed_paths())

    def missing_paths(self) -> dict[str, HealthWarning]:
        """Return a warning for each shared path that the host no longer has."""
        box = self._sandbox.running_box
        if not box:
            return {}
        workspace = box.plan.workspace
        former_path = workspace.guest_path if workspace.guest_path != workspace.path else None
        return {path: _missing(path) for path in self._expected if path != former_path and inode_at(path) is None}

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        self._expect(box.plan)
        box.connection.tasks.spawn(self._watch())
        yield

    async def reconfigured(self, box: RunningBox) -> None:
        self._expect(box.plan)

    async def after_destroy(self) -> None:
        await self._tasks.finish()

    def is_box_current(self) -> bool:
        if not self.has_changes or not self._sandbox.running_box:
            return True
        if not self._tasks:
            holding = contextlib.ExitStack()
            holding.enter_context(self._sandbox.relay.holding())
            self._tasks.spawn(self._apply_changes()).add_done_callback(lambda _: holding.close())
        return False

    async def catch_up(self) -> None:
        """Apply the changes before a call. A running cell is never cut short, so a call then gets the old box."""
        if not self._sandbox.relay.is_busy:
            self.is_box_current()
        await self._tasks.finish()

    async def note_notebook_moved(self, folder: str) -> None:
        """Take note that the notebook is now in this folder, which may be the workspace under a new name."""
        sandbox = self._sandbox
        plan = sandbox.require_plan()
        workspace = plan.workspace
        location = _location(plan)
        if location and await asyncio.to_thread(os.path.realpath, folder) == location + workspace.subfolder:
            self._notebook_folder = None
            sandbox.planner.work_in(folder)
        elif folder != self._notebook_folder:
            self._notebook_folder = folder
            if workspace.shared:
                sandbox.notices.show(
                    f"The notebook is now in {folder}, but this kernel still works in {workspace.cwd}. "
                    "Restart the kernel to work beside the notebook."
                )

    def follow_notebook(self) -> None:
        """Have the next plan use the folder that the notebook was moved to, if it was."""
        if self._notebook_folder:
            self._sandbox.planner.work_in(self._notebook_folder)
            self._notebook_folder = None

    def _expect(self, plan: Plan) -> None:
        workspace = plan.workspace
        pins = plan.mount_plan.pins
        # A replaced file inside a mounted workspace shows through that mount by itself.
        shows_through = workspace.shared and workspace.mode in ("rw", "ro")
        sources = [extra.source for extra in plan.extra_mounts]
        watched = [path for path in sources if not (shows_through and within(path, workspace.path))]
        self._expected = {path: pins[path].inode for path in watched if path in pins}
        if workspace.shared:
            self._expected |= {workspace.guest_path: None, workspace.path: workspace.inode}
        self._needs_new_box = False

    def _changed_paths(self) -> dict[str, Inode | None]:
        return {path: inode for path, expected in self._expected.items() if (inode := inode_at(path)) != expected}

    async def _watch(self) -> None:
        """Follow a move at once, even during a cell, since protected files are watched by their paths."""
        while seen := {path: inode_at(path) for path in self._expected}:
            if seen != self._expected:
                await self._follow_move()
                await self._remount_files()
            if seen.keys() == self._expected.keys():
                await POLLER.wait(Watch((inode_at, path), partial(operator.ne, inode)) for path, inode in seen.items())

    async def _apply_changes(self) -> None:
        await self._follow_move()
        await self._remount_files()
        changed = self._changed_paths()
        replaced = [path for path, inode in changed.items() if inode is not None]
        needs_new_box = self._needs_new_box
        # Whatever comes of it, each change is tried only once.
        self._needs_new_box = False
        self._expected |= changed
        if (replaced or needs_new_box) and not self._sandbox.is_ending:
            await self._replace_box(f"{replaced[0]} was replaced" if replaced else "The workspace was moved")
        for path, warning in self.missing_paths().items():
            if path in changed:
                self._sandbox.notices.show(f"{warning.message} {warning.hint}")

    async def _follow_move(self) -> None:
        """If the workspace has only been moved, give the running box a plan for its new path."""
        try:
            await self._sandbox.reconfigure(self._plan_for_move, is_move=True)
        except SandboxError:
            self._needs_new_box = True  # the replacement meets the same error, and reports it

    async def _plan_for_move(self) -> Plan | None:
        sandbox = self._sandbox
        box = sandbox.running_box
        if not box or self._needs_new_box or not box.plan.workspace.shared:
            return None
        workspace = box.plan.workspace
        location = _location(box.plan)
        if (
            location is None
            or location == workspace.path
            or inode_at(workspace.guest_path) not in (None, workspace.inode)
        ):
            return None
        plan = await sandbox.make_plan(sandbox.layer, location)
        if plan.box.without_host_paths() != box.plan.box.without_host_paths():
            log.debug("The workspace was moved to %r, where it needs another box", location)
            plan.close()
            self._needs_new_box = True
            return None
        if location != workspace.guest_path:
            sandbox.notices.show(
                f"{workspace.path} is now {location}, with its packages, snapshots and shares. "
                f"Until the kernel restarts, the code still sees it at {workspace.guest_path}.",
                keep=True,
            )
        return plan

    async def _remount_files(self) -> None:
        """Mount each shared file again that the host has replaced, where the engine can."""
        async with self._remounting:
            if not (box := self._sandbox.running_box):
                return
            for path in self._changed_paths():
                inode = await to_thread_uncancellable(_remount, box.connection.box, box.plan, path)
                if inode and box.alive and path in self._expected:
                    self._expected[path] = inode

    async def _replace_box(self, what_happened: str) -> None:
        sandbox = self._sandbox
        layer = sandbox.layer
        log.debug("Replacing the box: %r", what_happened)
        try:
            async with _layer_locks.setdefault(layer.folder, asyncio.Lock()):
                has_namespace = await sandbox.unless_destroyed(self._save_namespace())
                image = layer.image, layer.base_image
                await sandbox.replace_now(
                    Replacement(done="started again", image=image, keeps_files=True, loads_namespace=has_namespace)
                )
        except SandboxError as error:
            notice = (
                f"{what_happened} on the host, and the code still sees the old one. {error.message} "
                "Restart the kernel to see the new one."
            )
        else:
            carried = "Variables were carried over, but background" if has_namespace else "Background"
            notice = (
                f"{what_happened} on the host, so the sandbox was started again to show it. "
                f"{carried} processes have ended and /tmp is empty."
            )
        if not sandbox.is_ending:
            sandbox.notices.show(notice, keep=True)

    async def _save_namespace(self) -> bool:
        """Have the Python kernel leave its variables for the next one. Return False if there is no such kernel."""
        box = self._sandbox.box
        assert box
        kernels = self._sandbox.feature(Kernels)
        notebook = kernels.notebook
        if notebook and notebook.is_alive and box.plan.kernel.is_ipython:
            run: namespace.Run = notebook.run_first
        elif not notebook and kernels.code.has_python(box.connection):
            run = kernels.runner(box, None)
        else:
            return False
        await namespace.leave_for_next_kernel(run, box.files)
        return True


def _missing(path: str) -> HealthWarning:
    message = printable(f"{path} is no longer on the host, so what the code writes there may fail or be lost.")
    return HealthWarning("missing_path", message, "Put it back, or save your results in another place.")


def _location(plan: Plan) -> str | None:
    """Return the present host path of a plan's workspace, or None if it has been deleted."""
    return plan.mount_plan.pins[plan.workspace.path].location()


def _remount(box: Box, plan: Plan, path: str) -> Inode | None:
    """Mount a replaced file again, and return its inode. Return None if that cannot be done. This blocks."""
    with contextlib.suppress(SandboxError), contextlib.closing(PinnedPath(path)) as pin:
        is_file = stat.S_ISREG(os.fstat(pin.descriptor).st_mode)
        if any(mount.real == path for mount in plan.mount_plan.stand_in_mounts):
            return pin.inode  # the box has its stand-in, which follows it
        mounts = [replace(mount, descriptor=pin.descriptor) for mount in plan.box.spec.mounts if mount.source == path]
        if is_file and path != plan.workspace.path and box.prepare_hot_mount() and box.hot_mount(mounts):
            return pin.inode
    return None
