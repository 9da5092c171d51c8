"""Ending sandboxes at their lifetimes, and wording what went with one that has ended."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from ...aio import TaskSet
from ...errors import SandboxError
from ...text import format_duration, printable
from ..box import exits
from ..box.exits import ExitReason
from ..children.tree import Child, SandboxTree
from ..sandbox import idle_timer
from ..sandbox.sandbox import Sandbox

_BUSY_CPU_PERCENT = 5
_PATIENCE = 5


class Expiries:
    """The timers of one gateway's sandboxes."""

    def __init__(self, families: SandboxTree, remove: Callable[[Sandbox, ExitReason], object]) -> None:
        self._families = families
        self._remove = remove
        self._timers: dict[Sandbox, asyncio.TimerHandle] = {}
        self._watches: dict[Sandbox, asyncio.Task[None]] = {}
        self._starts: dict[Sandbox, float] = {}
        self._tasks = TaskSet()

    def after(self, sandbox: Sandbox, seconds: float | None) -> None:
        """End it that long from now, whatever it is running. None is never."""
        if earlier := self._timers.pop(sandbox, None):
            earlier.cancel()
        sandbox.expires = None if seconds is None else time.time() + seconds
        if seconds is not None and not sandbox.ending:
            self._starts.setdefault(sandbox, time.time())
            self._timers[sandbox] = asyncio.get_running_loop().call_later(seconds, self._run_out, sandbox)

    def when_idle(self, sandbox: Sandbox) -> None:
        """Give it the default lifetime: it ends once it is unused, or at the ceiling."""
        sandbox.activity.idle_timeout = idle_timer.IDLE_SECONDS
        sandbox.touch()
        self.after(sandbox, sandbox.planned.settings.max_lifetime)
        if not sandbox.ending:
            self._watches[sandbox] = self._tasks.spawn(self._watch(sandbox))

    def forget(self, sandbox: Sandbox) -> None:
        self._starts.pop(sandbox, None)
        for timer in (self._timers.pop(sandbox, None), self._watches.pop(sandbox, None)):
            if timer:
                timer.cancel()

    async def _watch(self, sandbox: Sandbox) -> None:
        await sandbox.activity.until_idle(lambda: self._is_working(sandbox))
        why = f"it had not been used for {format_duration(idle_timer.IDLE_SECONDS)}"
        self._remove(sandbox, exits.of_sandbox("lifetime", why, "To keep the next one longer, give it a `lifetime`."))

    async def _is_working(self, sandbox: Sandbox) -> bool:
        """Look for work that no call waits for. A guest can fake some of it, which gains no more than a job would."""
        has_job = any(not entry.ended.is_set() for entry in sandbox.runs.current)
        is_visited = sandbox.network.inlet.was_used_since(sandbox.activity.last_used)
        if has_job or is_visited or self._families.children(sandbox):
            return True
        if not (gauge := sandbox.services.insight.account(sandbox).running):
            return False
        if gauge.cpu_percent > _BUSY_CPU_PERCENT:  # as a thread of a kernel can be, after its code has returned
            return True
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                return (await gauge.link.ask("left-running", {})).left_running
        return gauge.link.alive  # it is too busy to answer

    def _run_out(self, sandbox: Sandbox) -> None:
        if seconds := sandbox.kernel_lifetime:
            sandbox.record("limit-exceeded", limit="kernel_lifetime", value=seconds)
            why = f"it reached its `kernel_lifetime` of {seconds:g} s"
            hint = "To give a kernel longer, raise that in sandbox.toml."
        elif sandbox.activity.idle_timeout:
            longest = format_duration(sandbox.planned.settings.max_lifetime)
            why = f"it reached the longest lifetime that a sandbox may have, {longest}"
            hint = "To raise that, set `lifetime` under [ceiling] in sandbox.toml."
        else:
            given = round((sandbox.expires or 0) - self._starts[sandbox], 1)
            why = f"it reached the end of its lifetime of {format_duration(given)}"
            hint = "Give the next one a longer `lifetime`, or `extend` it in time."
            if isinstance(sandbox, Child):
                hint += " `lifetime` in the profile's `spawn` table in sandbox.toml is the most that a child may have."
        self._remove(sandbox, exits.of_sandbox("lifetime", why, hint))


def is_workspace_kept(sandbox: Sandbox) -> bool:
    """Say whether the files that its code writes in the workspace outlast it."""
    plan = sandbox.planned
    is_scratch = Path(plan.workspace.path).is_relative_to(plan.folders.scratch.resolve())
    return not (is_scratch or plan.workspace.mode == "copy")


def what_goes(sandbox: Sandbox, wipe: bool) -> str:
    """Word what is deleted with a sandbox, and what is kept."""
    if not sandbox.plan:
        return ""
    layer = f"Its home folder and installed packages {'are kept' if sandbox.layer.is_kept else 'were deleted'}."
    workspace = sandbox.plan.workspace
    if workspace.mode == "copy" and workspace.shared:
        files = f"Its private copy of {workspace.path} was deleted, with the changes in it."
    elif wipe or not is_workspace_kept(sandbox):
        files = "Its workspace was deleted, with the files in it."
    elif workspace.mode == "review":
        files = f"Its changes to {workspace.path} still wait for review."
    else:
        files = f"Its workspace is kept, in {workspace.path}."
    return printable(f"{layer} {files}")
