"""Keeping a running sandbox on the right files when the host moves or replaces what it has mounted.

A mount follows a folder, and not its path. So there are two cases:

- The workspace has been renamed or moved. The box goes on undisturbed, and shows it where it did. Only the plan is made
  again, so that the gateway's guards and records follow it.
- A path that the box shows now leads to another file or folder. A file is mounted again. For a folder, or where that
  cannot be done, the box is replaced before the next cell or command, and the kernel's variables go with it.
"""

import asyncio
import contextlib
import operator
import os
import stat
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...aio import TaskSet, to_thread_uncancellable
from ...engines import Box
from ...engines.poller import POLLER, Watch
from ...errors import SandboxError
from ...hostfs.write_history import Inode, inode_of
from ...planning import PinnedPath, Plan
from ...policy.folders import within
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles
from ..kernels import namespace
from ..sandbox import replace as replacing

if TYPE_CHECKING:
    from ..sandbox.sandbox import Sandbox

_turns: "weakref.WeakValueDictionary[Path, asyncio.Lock]" = weakref.WeakValueDictionary()
"""For each layer. Notebooks that share one pass their variables on through the same file in it."""


class MoveFollower:
    """One for each sandbox."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self.next_folder: str | None = None
        """Where the notebook has been moved to, if that is another folder than the workspace."""
        self._sandbox = sandbox
        self._expected: dict[str, Inode | None] = {}
        """What each path that matters to the box led to, when that was last dealt with."""
        self._is_outdated = False
        """Whether only a new box can follow the workspace's move."""
        self._tasks = TaskSet()
        self._catching_up: asyncio.Task[None] | None = None

    def watch(self, link: AgentConnection, plan: Plan) -> None:
        """Call it for each new box."""
        self.expect(plan)
        link.tasks.spawn(self._watch())

    def expect(self, plan: Plan) -> None:
        """Call it for each new plan that the running box serves."""
        space, pins = plan.workspace, plan.mount_plan.pins
        # What lies in a workspace that is mounted itself shows through that mount when it is replaced.
        shows_through = space.shared and space.mode in ("rw", "ro")
        extras = (
            extra.source for extra in plan.extra_mounts if not (shows_through and within(extra.source, space.path))
        )
        self._expected = {path: pins[path].inode for path in extras if path in pins}
        if space.shared:
            self._expected |= {space.guest_path: None, space.path: space.inode}
        self._is_outdated = False

    @property
    def has_changes(self) -> bool:
        return self._is_outdated or bool(self._changed())

    def is_box_current(self) -> bool:
        """Say whether the next cell may run now. If not, begin to catch up, and hold the cells until that is over."""
        if not self.has_changes or self._sandbox.state != "running":
            return True
        self._begin()
        return False

    async def catch_up(self) -> None:
        """Call it before a command. A cell that is running is never cut short, so the command then runs as it would."""
        if not self._sandbox.relay.is_busy:
            self.is_box_current()
        if self._catching_up and not self._catching_up.done():
            await asyncio.wait([self._catching_up])

    async def note_notebook_moved(self, folder: str) -> None:
        """Hear from Jupyter that the notebook is in this folder now, be it another or the same one renamed."""
        sandbox, space = self._sandbox, self._sandbox.planned.workspace
        location = sandbox.planned.mount_plan.pins[space.path].location()
        if location and await asyncio.to_thread(os.path.realpath, folder) == location + space.subfolder:
            self.next_folder = None
            sandbox.planner.work_in(folder)
        elif folder != self.next_folder:
            self.next_folder = folder
            if space.shared:
                sandbox.relay.notify(
                    f"The notebook is now in {folder}, but this kernel still works in {space.cwd}. "
                    "Restart the kernel to work beside the notebook."
                )

    async def close(self) -> None:
        await self._tasks.finish()

    def _changed(self) -> dict[str, Inode | None]:
        return {path: now for path, then in self._expected.items() if (now := _inode(path)) != then}

    async def _watch(self) -> None:
        """Follow a move at once, even during a cell, since the guards on protected files go by their paths."""
        while seen := {path: _inode(path) for path in self._expected}:
            if seen != self._expected:
                await self._follow_move()
                await self._remount_files()
            if seen.keys() == self._expected.keys():
                await POLLER.wait(Watch((_inode, path), partial(operator.ne, then)) for path, then in seen.items())

    def _begin(self) -> None:
        if not self._catching_up or self._catching_up.done():
            holding = contextlib.ExitStack()
            holding.enter_context(self._sandbox.relay.holding())
            self._catching_up = self._tasks.spawn(self._catch_up())
            self._catching_up.add_done_callback(lambda _: holding.close())

    async def _catch_up(self) -> None:
        await self._follow_move()
        await self._remount_files()
        changed = self._changed()
        replaced = [path for path, now in changed.items() if now is not None]
        is_outdated, self._is_outdated = self._is_outdated, False
        self._expected |= changed  # whatever comes of it, it is tried once
        if replaced or is_outdated:
            await self._replace_box(f"{replaced[0]} was replaced" if replaced else "The workspace was moved")

    async def _follow_move(self) -> None:
        """If the workspace has only been moved, give the running box a plan for its new path."""
        sandbox = self._sandbox
        async with sandbox.changing:
            if sandbox.state != "running" or self._is_outdated:
                return
            space = sandbox.planned.workspace
            location = sandbox.planned.mount_plan.pins[space.path].location()
            if (
                not space.shared
                or location in (None, space.path)
                or _inode(space.guest_path) not in (None, space.inode)
            ):
                return
            try:
                self._is_outdated = not await sandbox.follow_workspace(str(location))
            except SandboxError:
                self._is_outdated = True  # the replacement meets the same error, and reports it
            if not self._is_outdated and location != space.guest_path:
                sandbox.patrol.report(
                    f"{space.path} is now {location}, with its packages, snapshots and shares. "
                    f"Until the kernel restarts, the code still sees it at {space.guest_path}."
                )

    async def _remount_files(self) -> None:
        """Mount each shared file again that the host has replaced, where the engine can."""
        sandbox = self._sandbox
        async with sandbox.changing:
            for path in self._changed() if sandbox.state == "running" and sandbox.link else ():
                assert sandbox.link
                if inode := await to_thread_uncancellable(_remount, sandbox.link.box, sandbox.planned, path):
                    self._expected[path] = inode

    async def _replace_box(self, what: str) -> None:
        sandbox, layer = self._sandbox, self._sandbox.layer
        try:
            async with _turns.setdefault(layer.folder, asyncio.Lock()):
                has_variables = await sandbox.unless_destroyed(self._save_variables())
                image = layer.image, layer.base_image
                change = replacing.Replacement("started again", image=image, same_files=True, variables=has_variables)
                await replacing.replace_now(sandbox, change, lambda text: None, self._tasks)
        except SandboxError as error:
            sandbox.patrol.report(
                f"{what} on the host, and the code still sees the old one. {error.message} "
                "Restart the kernel to see the new one."
            )
        else:
            carried = "Variables were carried over, but background" if has_variables else "Background"
            sandbox.patrol.report(
                f"{what} on the host, so the sandbox was started again to show it. "
                f"{carried} processes have ended and /tmp is empty."
            )

    async def _save_variables(self) -> bool:
        """Have the Python kernel leave its variables for the next. Return False if there is no such kernel."""
        sandbox, link, plan = self._sandbox, self._sandbox.link, self._sandbox.planned
        assert link
        if sandbox.notebook and sandbox.notebook.is_alive and plan.kernel.is_ipython:
            run: namespace.Run = sandbox.notebook.run_first
        elif not sandbox.notebook and sandbox.interpreters.has_python(link):
            run = namespace.in_turn(sandbox, link, plan, None, lambda text: None)
        else:
            return False
        await namespace.leave_for_next_kernel(run, GuestFiles(link, plan))
        return True


def _remount(box: Box, plan: Plan, path: str) -> Inode | None:
    """Blocks. Return the inode of the file that the box now shows, or None if it could not be mounted."""
    with contextlib.suppress(SandboxError), contextlib.closing(PinnedPath(path)) as pin:
        is_file = stat.S_ISREG(os.fstat(pin.descriptor).st_mode)
        if any(spot.real == path for spot in plan.mount_plan.stand_in_mounts):
            return pin.inode  # the box has its stand-in, which follows it
        mounts = [replace(mount, descriptor=pin.descriptor) for mount in plan.box.spec.mounts if mount.source == path]
        if is_file and path != plan.workspace.path and box.prepare_hot_mount() and box.hot_mount(mounts):
            return pin.inode
    return None


def _inode(path: str) -> Inode | None:
    try:
        return inode_of(os.lstat(path))
    except OSError:
        return None
