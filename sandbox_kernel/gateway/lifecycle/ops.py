"""Describing, restarting, changing and ending sandboxes."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from ...aio import to_thread_uncancellable
from ...api import messages as m
from ...api.lifecycle import (
    DESTROY,
    EXTEND,
    LIST,
    RECONFIGURE,
    RESET,
    SHARE,
    STATUS,
    UNSHARE,
    DestroyResult,
    DestroySandbox,
    ExtendLifetime,
    LimitStatus,
    Reconfigure,
    ResetSandbox,
    Sandboxes,
    ShareSandbox,
    Status,
)
from ...errors import SandboxError, no_sandbox
from ...hostfs.folders import empty_tree, remove_tree
from ...planning import Plan
from ...policy import values
from ...policy.access import Role, authorize
from ...policy.folders import within
from ...policy.settings import Settings
from ...policy.values import argument, parse_duration
from ...text import format_duration, format_size, printable, quoted, some_of, wellformed
from ..box.boot import RunningBox
from ..call import Call, pair
from ..children import tree
from ..children.peer_links import host_of
from ..commands.history import RunHistory
from ..monitor.monitor import BoxMonitor
from ..network.network import Network
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from ..snapshots.checkpoints import Checkpoints
from ..workspace_sync.scheduler import WorkspaceSync
from .lifetime import Lifetime, is_workspace_kept
from .moves import MoveFollower

log = logging.getLogger(__name__)

_AGENT_TIMEOUT = 2
_START_ALLOWANCE = 60
"""Seconds allowed for a start, since a lifetime counts from when the box runs, and `created` is earlier."""
_CHILD_ALLOWANCE = 0.5


async def reconfigure(call: Call, request: Reconfigure) -> Status:
    """Read the settings again as a kernel restarts, and return once a box runs under them.

    The box is kept wherever it can serve them.
    """
    sandbox = call.sandbox
    losses = None

    async def choose_plan() -> Plan:
        nonlocal losses
        await sandbox.feature(BoxMonitor).restore_protection()  # this may end the box, which then cannot be kept
        sandbox.planner.caller = request.caller
        sandbox.feature(MoveFollower).follow_notebook()
        plan = await sandbox.make_plan()
        box = sandbox.running_box
        if box and box.plan.box != plan.box:
            plan = await _prefer_same_box(sandbox, box, plan)
        if box and box.plan.box != plan.box:
            losses = await _describe_losses(sandbox, box)
        return plan

    await sandbox.reconfigure(choose_plan, call.progress)
    if losses:
        sandbox.notices.show(losses)
    await sandbox.ensure_running(call.progress)
    return describe(sandbox)


async def list_all(call: Call, request: m.Request) -> Sandboxes:
    live = call.gateway.live_sandboxes
    return Sandboxes([describe(sandbox) for sandbox in live if not authorize(call.principal, STATUS, sandbox.target)])


async def status(call: Call, request: m.Addressed) -> Status:
    return describe(call.sandbox)


async def extend(call: Call, request: ExtendLifetime) -> Status:
    """Give a sandbox more time, within the ceiling and, for a child, within the spawn policy."""
    more = argument("time", parse_duration, request.by)
    sandbox = call.sandbox
    lifetime = sandbox.feature(Lifetime)
    if lifetime.hard_deadline is None or sandbox.plan is None:
        raise SandboxError(
            "bad_request", "This sandbox has no time limit.", "It lasts as long as its kernel or its creator."
        )
    if deadline := sandbox.activity.deadline:
        if deadline + more > lifetime.hard_deadline:  # with an idle timeout, that is the ceiling
            raise too_long(sandbox.plan.settings)
        sandbox.activity.postpone(deadline + more)
        return describe(sandbox)
    extended = lifetime.hard_deadline + more
    if extended - sandbox.created > sandbox.plan.settings.max_lifetime + _START_ALLOWANCE:
        raise too_long(sandbox.plan.settings)
    if reservation := call.gateway.tree.reservations.get(sandbox):
        policy = tree.policy_of(sandbox)
        longest = policy.lifetime if policy else 0
        if extended - (reservation.began or 0) > longest + _CHILD_ALLOWANCE:
            hint = "Ask for less, or raise `lifetime` in the profile's `spawn` table in sandbox.toml."
            raise SandboxError("spawn_limit", f"A child's whole lifetime may be {longest:g}s at most.", hint)
    lifetime.end_after(extended - time.time())
    return describe(sandbox)


async def reset(call: Call, request: ResetSandbox) -> Status:
    """Replace the box and its layer by fresh ones, perhaps on another image and with an emptied workspace."""
    layers = call.sandbox.layers
    wiped = _folders_to_wipe(call, request)
    image = request.image and argument("image", values.image, request.image)
    if image and call.principal.role is not Role.USER:
        hint = "Run `jupyter sandbox reset --image` in a terminal."
        raise SandboxError("forbidden", "Only you can choose the image.", hint)

    async def finish(plan: Plan) -> None:
        if image:
            await asyncio.to_thread(layers.forget_origin, image)
        call.record("reset", wiped=bool(wiped))

    async def wipe_workspace() -> None:
        await call.sandbox.feature(WorkspaceSync).wipe()
        for folder in wiped:
            await to_thread_uncancellable(empty_tree, folder)

    is_pending = await call.replace_box(
        Replacement(
            done="reset",
            base=None if image else layers.origin,
            image=(image, None) if image else layers.origin_image,
            wipe_workspace=wipe_workspace if wiped else None,
            afterwards=(finish,),
        )
    )
    status = describe(call.sandbox)
    status.pending = is_pending
    return status


async def destroy(call: Call, request: DestroySandbox) -> DestroyResult:
    """End a sandbox. With `wipe`, also delete its own workspace, even if the sandbox has ended already."""
    if call.addressed is None:
        await asyncio.to_thread(_wipe_kept_workspace, call, request.sandbox or "")
        return DestroyResult(["The sandbox had already ended. Its workspace has now been deleted."])
    if call.principal.agent not in (None, call.sandbox.identity.agent) and not call.sandbox.parent:
        raise SandboxError(
            "forbidden", "An agent may destroy only the sandboxes that it created.", "Ask the user to destroy it."
        )
    wiped = _folders_to_wipe(call, request) if request.wipe else []
    await call.gateway.destroy(call.sandbox, wipe=bool(wiped))
    for folder in wiped:
        await asyncio.to_thread(remove_tree, folder)
    return DestroyResult(list(call.sandbox.notices.kept))


async def share(call: Call, request: ShareSandbox) -> Status:
    if request.agent != "*":
        argument("agent", values.name, request.agent)
    call.sandbox.shared_with.add(request.agent)
    return describe(call.sandbox)


async def unshare(call: Call, request: ShareSandbox) -> Status:
    shared = call.sandbox.shared_with
    if "*" in shared and request.agent != "*":
        raise SandboxError(
            "bad_request", "The sandbox is shared with every agent.", "Leave the name out to stop sharing it with all."
        )
    if request.agent == "*":
        shared.clear()
    else:
        shared.discard(request.agent)
    return describe(call.sandbox)


def too_long(settings: Settings) -> SandboxError:
    """Build the error for a lifetime that is above the ceiling."""
    return SandboxError(
        "bad_request",
        f"A sandbox's whole lifetime may be {format_duration(settings.max_lifetime)} at most.",
        "Ask for less, or change `lifetime` under [ceiling] in sandbox.toml.",
    )


def _wipe_kept_workspace(call: Call, name: str) -> None:
    """Delete the workspace that an ended sandbox left. An MCP client's is named NAME@AGENT. This blocks."""
    kept = {folder.name: folder for folder in call.gateway.runtime_paths.state.glob("workspaces/*")}
    if name not in kept:
        raise no_sandbox(quoted(name))
    if call.gateway.store.query("SELECT 1 FROM sandboxes WHERE name = ?", name.partition("@")[0]):
        raise SandboxError(
            "sandbox_busy", f"A sandbox may still be using the workspace {quoted(name)}.", "End it first."
        )
    remove_tree(kept[name])


def _folders_to_wipe(call: Call, request: DestroySandbox) -> list[Path]:
    """Return the folders that the request's `wipe` empties. Raise SandboxError if it may not."""
    plan = call.sandbox.require_plan()
    principal = call.principal
    if not request.wipe:
        return []
    if principal.sandbox or principal.agent not in (None, call.sandbox.identity.agent):
        raise SandboxError(
            "forbidden", "Only you can wipe the workspace.", "Run `jupyter sandbox reset --wipe` in a terminal."
        )
    if plan.workspace.shared:
        message = printable(f"{plan.workspace.path} is your folder, not the sandbox's own, so it is never wiped.")
        raise SandboxError("bad_request", message, "Leave `wipe` out.")
    return [Path(plan.workspace.path)]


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
    reply = await box.connection.try_ask("left-running", _AGENT_TIMEOUT)
    return reply is not None and reply.left_running


def describe(sandbox: Sandbox) -> Status:
    """Build a sandbox's status. While the sandbox is starting, the parts that need a plan or a box are empty."""
    identity = sandbox.identity
    plan = sandbox.plan
    parent = sandbox.parent
    status = Status(
        id=identity.id,
        name=identity.name,
        title=identity.title,
        kernel_id=identity.kernel_id,
        agent=identity.agent,
        shared_with=sorted(sandbox.shared_with),
        parent=parent.identity.name if parent else None,
        host=host_of(sandbox),
        state=sandbox.status,
        python=sandbox.box.python if sandbox.box else "",
        created=sandbox.created,
        expires=sandbox.feature(Lifetime).deadline,
        idle_timeout=sandbox.activity.idle_timeout,
        idle=round(time.time() - max(sandbox.activity.last_used, sandbox.relay.last_used), 1),
    )
    if plan:
        profile = plan.settings.profile
        network = sandbox.feature(Network)
        status.profile = plan.profile_name
        status.image = profile.image
        status.outputs = profile.outputs
        status.workspace = plan.workspace.path
        status.workspace_mode = plan.workspace.mode
        status.cwd = plan.workspace.cwd
        status.mounts = [
            m.MountInfo(extra.source, extra.target, "rw" if extra.writable else "ro") for extra in plan.extra_mounts
        ]
        status.volumes = [m.MountInfo(each.name, each.target, "rw" if each.writable else "ro") for each in plan.volumes]
        status.snapshot = sandbox.layer.base and sandbox.layer.base.name
        status.workspace_kept = is_workspace_kept(sandbox)
        status.kept = sandbox.layer.is_kept
        status.checkpoints = [point.turn.number for point in sandbox.feature(Checkpoints).earlier() if point.record]
        status.region = profile.region
        status.settings_error = plan.settings_error
        status.protected = [wellformed(path) for path in plan.mount_plan.protected]
        status.masked = [wellformed(file.path) for file in plan.mount_plan.masked.needed]
        status.allow_net = list(map(str, network.rules.allowed(network.rule_overrides)))
        from_settings = set(map(str, network.rules.settings.profile.allow_net))
        status.granted = [rule for rule in status.allow_net if rule not in from_settings]
        status.deny_net = list(map(str, network.rules.settings.profile.deny_net))
        status.revoked = list(map(str, network.revoked))
        status.locked = network.rule_overrides.locked
        status.secrets = sorted(network.gate.vault.secrets)
        status.origins = dict(plan.settings.origins)
        if parent:
            status.origins["allow_net"] = parent.identity.name
        status.notes = [
            wellformed(note) for note in (*plan.notices, *plan.notes, *network.notes, *sandbox.notices.kept)
        ]
    if sandbox.status == "stopped" and sandbox.box and (ending := sandbox.box.exit_reason):
        status.cause = ending.cause
        status.message = str(ending)
    if plan and sandbox.box:
        box = sandbox.box.connection.box
        status.engine = box.engine
        status.isolation = box.isolation
        status.limits = {
            name: LimitStatus(value, format_size(value) if name == "memory" else f"{value:g}", name in box.enforced)
            for name, value in vars(plan.box.spec.limits).items()
        }
        status.limits["disk"] = LimitStatus(
            plan.disk, format_size(plan.disk), "disk" in box.enforced, sandbox.feature(BoxMonitor).disk.used
        )
    return status


HANDLERS = [
    pair(RECONFIGURE, reconfigure),
    pair(LIST, list_all),
    pair(STATUS, status),
    pair(DESTROY, destroy),
    pair(EXTEND, extend),
    pair(RESET, reset),
    pair(SHARE, share),
    pair(UNSHARE, unshare),
]
