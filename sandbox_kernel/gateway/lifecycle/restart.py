"""What a kernel's restart costs when its settings or its files call for a new box, and when it need not cost that."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from ...errors import SandboxError
from ...planning import Plan
from ...policy.folders import within
from ...text import some_of
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles

if TYPE_CHECKING:
    from ..sandbox.sandbox import Sandbox

_PATIENCE = 2


async def spare_the_box(sandbox: "Sandbox", link: AgentConnection, earlier: Plan, plan: Plan) -> Plan:
    """Return a plan that the running box serves, if `plan` differs only in what the workspace now holds.

    Credential files and replaced files are covered while a box runs, so they need no new one. A new file that the host
    runs does, but a job is not ended for it. Otherwise return `plan`. The one that is not returned is closed.
    """
    space = earlier.workspace
    is_same_folder = space.shared and (plan.workspace.path, plan.workspace.inode) == (space.guest_path, space.inode)
    is_mounted = space.mode in ("rw", "ro") and not plan.box.spec.volumes
    if not (is_same_folder and is_mounted and plan.layer == earlier.layer) or sandbox.moves.has_changes:
        return plan
    guarded = {*earlier.mount_plan.protected, *earlier.mount_plan.sockets}
    unguarded = [path for path in (*plan.mount_plan.protected, *plan.mount_plan.sockets) if path not in guarded]
    if unguarded and not await _has_processes(sandbox, link):
        return plan
    try:
        same = await sandbox.plan_box(sandbox.layer, space.path)
    except BaseException:
        plan.close()
        raise
    if same.box != earlier.box:
        same.close()
        return plan
    plan.close()
    if unguarded:
        sandbox.patrol.report(
            f"The code can still change {some_of(unguarded)}, since protecting that would end what runs in the "
            "background. Restart the kernel again once that is over."
        )
    return same


async def describe_losses(sandbox: "Sandbox", link: AgentConnection, plan: Plan) -> str | None:
    """Word what ends with a running box, for the cell after the restart. Return None if that is nothing."""
    losses = ["its background processes were ended"] if await _has_processes(sandbox, link) else []
    with contextlib.suppress(SandboxError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            names, _ = await GuestFiles(link, plan).walk("/tmp", depth=1, limit=100)
        paths = (f"/tmp/{name}" for name in names if not name.startswith("."))
        if any(not any(within(mount.target, path) for mount in plan.mounts) for path in paths):
            losses.append("/tmp was emptied")
    if not losses:
        return None
    return f"The sandbox's shared folders, protected files or limits had changed, so {' and '.join(losses)}."


async def _has_processes(sandbox: "Sandbox", link: AgentConnection) -> bool:
    if any(not entry.ended.is_set() for entry in sandbox.runs.current):
        return True
    with contextlib.suppress(SandboxError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            return (await link.ask("left-running", {})).left_running
    return False
