"""Ending a sandbox when its time is up, and describing what is deleted with one that ends."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from ...aio import TaskSet
from ...text import format_duration, printable
from ..box import exits
from ..box.exits import ExitReason
from ..children.tree import SandboxTree
from ..commands.history import RunHistory
from ..network.network import Network
from ..sandbox.feature import Feature
from ..sandbox.sandbox import Sandbox
from ..telemetry.telemetry import SandboxTelemetry

IDLE_SECONDS = 600.0
"""How long a sandbox with the default lifetime may go unused."""
_BUSY_CPU_PERCENT = 5
_AGENT_TIMEOUT = 5


class Lifetime(Feature):
    """The timers that end one sandbox. With none set, it lasts as long as its kernel or its client."""

    def __init__(self, sandbox: Sandbox, tree: SandboxTree, destroy: Callable[[Sandbox, ExitReason], object]) -> None:
        self.hard_deadline: float | None = None
        """When the sandbox ends, whatever it is running."""
        self._sandbox = sandbox
        self._tree = tree
        self._destroy = destroy
        self._kernel_lifetime: float | None = None
        """The setting that `hard_deadline` comes from, if it does."""
        self._began: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tasks = TaskSet()

    @property
    def deadline(self) -> float | None:
        """When the sandbox ends, unless it is used or extended before then."""
        return min(filter(None, (self.hard_deadline, self._sandbox.activity.deadline)), default=None)

    def end_after(self, seconds: float | None) -> None:
        """End the sandbox that long from now, in place of any earlier deadline. None means never."""
        if self._timer:
            self._timer.cancel()
        self.hard_deadline = None if seconds is None else time.time() + seconds
        if seconds is not None and not self._sandbox.is_ending:
            self._began = self._began or time.time()
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def end_when_idle(self) -> None:
        """Give the sandbox the default lifetime: it ends once it has been unused for a while, or at the ceiling."""
        sandbox = self._sandbox
        sandbox.activity.idle_timeout = IDLE_SECONDS
        sandbox.touch()
        self.end_after(sandbox.require_plan().settings.max_lifetime)
        if not sandbox.is_ending:
            self._tasks.spawn(self._wait_until_idle())

    def use_kernel_lifetime(self, seconds: float | None) -> None:
        """Apply the `kernel_lifetime` setting. Time already spent counts, since a guest can force a restart."""
        previous = self._kernel_lifetime
        if seconds != previous:
            spent = previous - (self.hard_deadline - time.time()) if previous and self.hard_deadline else 0
            self._kernel_lifetime = seconds
            self.end_after(seconds and seconds - spent)

    async def before_destroy(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._tasks.close()

    async def _wait_until_idle(self) -> None:
        await self._sandbox.activity.until_idle(self._is_working)
        why = f"it had not been used for {format_duration(IDLE_SECONDS)}"
        hint = "To keep the next one longer, give it a `lifetime`."
        self._destroy(self._sandbox, exits.of_sandbox("lifetime", why, hint))

    async def _is_working(self) -> bool:
        """Look for work that no call waits for. A guest can fake some of it, which gains no more than a job would."""
        sandbox = self._sandbox
        has_job = any(not run.ended.is_set() for run in sandbox.feature(RunHistory).current)
        has_visitors = sandbox.feature(Network).ingress.was_used_since(sandbox.activity.last_used)
        if has_job or has_visitors or self._tree.children(sandbox):
            return True
        if not (sampler := sandbox.feature(SandboxTelemetry).account.running):
            return False
        if sampler.cpu_percent > _BUSY_CPU_PERCENT:  # a kernel's thread can go on after its cell has returned
            return True
        if reply := await sampler.connection.try_ask("left-running", _AGENT_TIMEOUT):
            return reply.left_running
        return sampler.connection.alive  # it is too busy to answer

    def _expire(self) -> None:
        sandbox = self._sandbox
        if seconds := self._kernel_lifetime:
            sandbox.record("limit-exceeded", limit="kernel_lifetime", value=seconds)
            why = f"it reached its `kernel_lifetime` of {seconds:g} s"
            hint = "To give a kernel longer, raise that in sandbox.toml."
        elif sandbox.activity.idle_timeout:
            longest = format_duration(sandbox.require_plan().settings.max_lifetime)
            why = f"it reached the longest lifetime that a sandbox may have, {longest}"
            hint = "To raise that, set `lifetime` under [ceiling] in sandbox.toml."
        else:
            assert self.hard_deadline and self._began
            given = round(self.hard_deadline - self._began, 1)
            why = f"it reached the end of its lifetime of {format_duration(given)}"
            hint = "Give the next one a longer `lifetime`, or `extend` it in time."
            if sandbox.parent:
                hint += " `lifetime` in the profile's `spawn` table in sandbox.toml is the most that a child may have."
        self._destroy(sandbox, exits.of_sandbox("lifetime", why, hint))


def is_workspace_kept(sandbox: Sandbox) -> bool:
    """Return True if the files that a sandbox writes in its workspace outlast it."""
    plan = sandbox.require_plan()
    is_scratch = Path(plan.workspace.path).is_relative_to(plan.folders.scratch.resolve())
    return not (is_scratch or plan.workspace.mode == "copy")


def describe_what_is_deleted(sandbox: Sandbox, wipe: bool) -> str:
    """Say in two sentences what is deleted with a sandbox, and what is kept."""
    layer = sandbox.layers.layer
    if not (sandbox.plan and layer):
        return ""
    packages = f"Its home folder and installed packages {'are kept' if layer.is_kept else 'were deleted'}."
    workspace = sandbox.plan.workspace
    if workspace.mode == "copy" and workspace.shared:
        files = f"Its private copy of {workspace.path} was deleted, with the changes in it."
    elif wipe or not is_workspace_kept(sandbox):
        files = "Its workspace was deleted, with the files in it."
    elif workspace.mode == "review":
        files = f"Its changes to {workspace.path} still wait for review."
    else:
        files = f"Its workspace is kept, in {workspace.path}."
    return printable(f"{packages} {files}")
