"""Creating, describing and ending sandboxes."""

import asyncio
import time

from ...api import messages as m
from ...policy import values
from ...policy.units import format_size, parse_duration
from ...text import wellformed
from .. import planning
from ..sandbox import Sandbox
from .arguments import argument
from .call import Call

MAX_LIFETIME = 24 * 3600


async def ping(call: Call, request: m.Request) -> m.Nothing:
    return m.Nothing()


async def variables(call: Call, request: m.ListVariables) -> m.Variables:
    marks = call.gateway.marks
    return await asyncio.to_thread(planning.wanted_variables, request.caller, request.profile, marks)


async def create(call: Call, request: m.Create) -> m.Status:
    if request.name is not None:
        argument("name", values.name, request.name)
    lifetime = None if request.lifetime == m.UNTIL_DISCONNECT else argument("lifetime", _lifetime, request.lifetime)
    sandbox = await call.gateway.create(request, call.principal.owner, call.progress)
    if lifetime is None:
        call.tied.append(sandbox)
    else:
        call.gateway.expire(sandbox, lifetime)
    return describe(sandbox)


async def reconfigure(call: Call, request: m.Reconfigure) -> m.Status:
    await call.sandbox.running(call.progress, request.caller)
    return describe(call.sandbox)


async def list_all(call: Call, request: m.Request) -> m.Sandboxes:
    own = (box for box in call.gateway.sandboxes.values() if box.identity.owner == call.principal.owner)
    return m.Sandboxes([describe(sandbox) for sandbox in own if sandbox.state != "destroyed"])


async def status(call: Call, request: m.Addressed) -> m.Status:
    return describe(call.sandbox)


async def destroy(call: Call, request: m.Addressed) -> m.Farewell:
    await call.gateway.destroy(call.sandbox)
    return m.Farewell(list(call.sandbox.patrol.notes))


async def stop(call: Call, request: m.Request) -> m.Nothing:
    call.gateway.stopping.set()
    return m.Nothing()


def describe(sandbox: Sandbox) -> m.Status:
    identity, plan, network = sandbox.identity, sandbox.plan, sandbox.network
    status = m.Status(
        id=identity.id,
        name=identity.name,
        kernel_id=identity.kernel_id,
        state=sandbox.state,
        python=sandbox.python,
        created=sandbox.created,
        expires=sandbox.expires,
        idle=round(time.time() - max(sandbox.last_used, sandbox.relay.last_used), 1),
    )
    if plan:
        profile = plan.settings.profile
        status.profile, status.image, status.outputs = plan.profile_name, profile.image, profile.outputs
        status.workspace, status.workspace_mode, status.cwd = (
            plan.workspace.path,
            plan.workspace.mode,
            plan.workspace.cwd,
        )
        status.mounts = [
            m.Mounted(extra.source, extra.target, "rw" if extra.writable else "ro") for extra in plan.extras
        ]
        status.protected = [wellformed(path) for path in plan.sharing.protected]
        status.allow_net = list(map(str, network.rules.allowed(network.amendments)))
        status.deny_net = list(map(str, network.rules.settings.profile.deny_net))
        status.revoked, status.locked = list(map(str, network.amendments.revoked)), network.amendments.locked
        status.secrets = sorted(network.gate.vault.secrets)
        status.origins = dict(plan.settings.origins)
        status.notes = [
            wellformed(note) for note in (*plan.notices, *plan.notes, *network.notes, *sandbox.patrol.notes)
        ]
    if plan and sandbox.link:
        box = sandbox.link.box
        status.engine, status.isolation = box.engine, box.isolation
        status.limits = {
            name: m.Limit(value, format_size(value) if name == "memory" else f"{value:g}", name in box.enforced)
            for name, value in vars(plan.box.spec.limits).items()
        }
        status.limits["disk"] = m.Limit(
            plan.disk, format_size(plan.disk), "disk" in box.enforced, sandbox.patrol.disk.used
        )
    return status


def _lifetime(text: str) -> float:
    seconds = parse_duration(text)
    if seconds > MAX_LIFETIME:
        raise ValueError("the longest is 24h")
    return seconds
