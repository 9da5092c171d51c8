"""Applying the present settings as a kernel restarts. The box is kept wherever it can serve them."""

import asyncio
import contextlib
import logging

from ...api.messages import Caller
from ...engines import Progress
from ...errors import SandboxError
from ...planning import Plan
from ...policy.folders import within
from ...text import some_of
from ..box.boot import RunningBox
from ..commands.history import RunHistory
from ..monitor.monitor import BoxMonitor
from ..sandbox.sandbox import Sandbox
from .moves import MoveFollower

log = logging.getLogger(__name__)

_AGENT_TIMEOUT = 2


async def reload_settings(sandbox: Sandbox, caller: Caller, progress: Progress) -> None:
    """Read the settings again for this caller, and return once a box runs under them."""
    losses = None

    async def choose_plan() -> Plan:
        nonlocal losses
        await sandbox.feature(BoxMonitor).restore_protection()  # this may end the box, which then cannot be kept
        sandbox.planner.caller = caller
        sandbox.feature(MoveFollower).follow_notebook()
        plan = await sandbox.make_plan()
        box = sandbox.running_box
        if box and box.plan.box != plan.box:
            plan = await _prefer_same_box(sandbox, box, plan)
        if box and box.plan.box != plan.box:
            losses = await _describe_losses(sandbox, box)
        return plan

    await sandbox.reconfigure(choose_plan, progress)
    if losses:
        sandbox.notices.show(losses)
    await sandbox.ensure_running(progress)


async def _prefer_same_box(sandbox: Sandbox, box: RunningBox, plan: Plan) -> Plan:
    """Return a plan that the running box serves, if `plan` differs only in what the workspace now holds.

    Credential files and replaced files are covered while a box runs, so they need no new box. A new autorun file does,
    but no background process is ended for it. Otherwise return `plan`. The plan that is not returned is closed.
    """
    current = box.plan
    workspace = current.workspace
    is_same_folder = (plan.workspace.path, plan.workspace.inode) == (workspace.guest_path, workspace.inode)
    is_mounted = workspace.shared and workspace.mode in ("rw", "ro") and not plan.box.spec.volumes
    if not (is_same_folder and is_mounted and plan.layer == current.layer) or sandbox.feature(MoveFollower).has_changes:
        return plan
    # The box's mounts stay as they are below, so the settings that shaped them must be the same.
    if (plan.workspace.mode, plan.settings.profile.unprotect) != (workspace.mode, current.settings.profile.unprotect):
        return plan
    protected = {*current.mount_plan.protected, *current.mount_plan.sockets}
    unprotected = [path for path in (*plan.mount_plan.protected, *plan.mount_plan.sockets) if path not in protected]
    if unprotected and not await _has_processes(sandbox, box):
        return plan
    try:
        same_box_plan = await sandbox.make_plan(sandbox.layer, workspace.path)
    except BaseException:
        plan.close()
        raise
    if same_box_plan.box != current.box:
        same_box_plan.close()
        return plan
    plan.close()
    log.debug("Only the workspace's files have changed, so the box is kept")
    if unprotected:
        sandbox.notices.show(
            f"The code can still change {some_of(unprotected)}, since protecting that would end what runs in the "
            "background. Restart the kernel again once that is over.",
            keep=True,
        )
    return same_box_plan


async def _describe_losses(sandbox: Sandbox, box: RunningBox) -> str | None:
    """Say what ends with a running box, for the cell after the restart. Return None if that is nothing."""
    losses = ["its background processes were ended"] if await _has_processes(sandbox, box) else []
    with contextlib.suppress(SandboxError, TimeoutError):
        async with asyncio.timeout(_AGENT_TIMEOUT):
            names, _ = await box.files.walk("/tmp", depth=1, limit=100)
        paths = (f"/tmp/{name}" for name in names if not name.startswith("."))
        if any(not any(within(mount.target, path) for mount in box.plan.mounts) for path in paths):
            losses.append("/tmp was emptied")
    if not losses:
        return None
    return f"The sandbox's shared folders, protected files or limits had changed, so {' and '.join(losses)}."


async def _has_processes(sandbox: Sandbox, box: RunningBox) -> bool:
    if any(not run.ended.is_set() for run in sandbox.feature(RunHistory).current):
        return True
    with contextlib.suppress(SandboxError, TimeoutError):
        async with asyncio.timeout(_AGENT_TIMEOUT):
            return (await box.connection.ask("left-running", {})).left_running
    return False
