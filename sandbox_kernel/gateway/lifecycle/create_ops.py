"""Creating a sandbox, within the ceiling and an agent's grant."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from ... import planning
from ...api import network as n
from ...api.lifecycle import (
    CREATE,
    DEFAULT_LIFETIME,
    NOT_FOR_AGENTS,
    UNTIL_DISCONNECT,
    AgentGrant,
    CreateSandbox,
    Status,
)
from ...errors import SandboxError
from ...hostfs.settings_files import load_settings
from ...policy import values
from ...policy.schema import DEFAULT_PROFILE
from ...policy.settings import Settings
from ...policy.values import parse_duration
from ..call import Call, argument, pair
from ..children.tree import ChildReservation
from ..network import ops as network
from ..network import secret_ops
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from ..snapshots import ops as snapshots
from . import ops
from .lifetime import Lifetime

MAX_NAMED = 64
"""Where no ceiling says how many sandboxes there may be."""
_KEYS = ("region", "image", "memory", "cpus", "allow_net", "snapshot", "volumes")


async def create(call: Call, request: CreateSandbox) -> Status:
    if grant := call.client.grant:
        request = await asyncio.to_thread(_within_grant, call, request, grant)
    keys = {key: value for key in (*_KEYS, "env") if (value := getattr(request, key)) not in (None, {})}
    request.overrides = request.overrides | keys

    async def set_up(inner: Call) -> None:
        plan, base = inner.sandbox.plan, inner.sandbox.layer.base
        network.refuse_beyond_ceiling(inner.sandbox.feature(Network))
        if grant and plan and plan.workspace.shared:  # it may stand in for an unsafe folder
            await asyncio.to_thread(call.host_path, plan.workspace.path)
        if grant and base and request.snapshot:
            snapshots.check_lock(inner, base)
        if grant and grant.allow_net and request.allow_net is None:
            await network.allow(inner, n.AllowRules(rules=grant.allow_net))
        for name, secret in (grant or request).secrets.items():
            await secret_ops.set_one(inner, n.SetSecret(name=name, **msgspec.structs.asdict(secret)))

    return await start(call, request, set_up=set_up)


async def start(
    call: Call,
    request: CreateSandbox,
    prepare: Callable[[Sandbox], None] | None = None,
    set_up: Callable[[Call], Awaitable[None]] | None = None,
    reservation: ChildReservation | None = None,
) -> Status:
    """`prepare` comes before its first box, and `set_up` after."""
    began, counts = time.monotonic(), call.gateway.telemetry.counts
    try:
        lifetime = await check(call, request)
        sandbox = await call.gateway.create(request, call.principal, call.progress, prepare, reservation)
    except SandboxError as error:
        counts.add("start_failures", error.reason)
        raise
    assert sandbox.box
    counts.add("starts", sandbox.box.connection.box.engine)
    counts.add("start_seconds", "", time.monotonic() - began)
    try:
        if set_up:
            await set_up(replace(call, addressed=sandbox))
        await snapshots.fill_workspace(sandbox)
    except BaseException:
        await call.gateway.destroy(sandbox)
        raise
    sandbox.is_set_up = True
    if request.lifetime == UNTIL_DISCONNECT:
        call.client.tied.append(sandbox)
    elif request.lifetime == DEFAULT_LIFETIME:
        sandbox.feature(Lifetime).end_when_idle()
    else:
        sandbox.feature(Lifetime).end_after(lifetime)
    return ops.describe(sandbox)


async def check(call: Call, request: CreateSandbox) -> float | None:
    """Refuse a request that cannot be met. Return its lifetime in seconds, if it gives a time."""
    if request.name is not None:
        argument("name", values.name, request.name)
    if request.name == "default" and call.principal.agent:  # the user's commands would go to it
        raise SandboxError("name_taken", "The name 'default' is kept for each caller's own.", "Pick another name.")
    settings = await asyncio.to_thread(_settings, call, request, request.overrides)
    lifetime = _lifetime(request.lifetime, settings)
    _check_count(call, request, settings)
    return lifetime


def _settings(call: Call, request: CreateSandbox, overrides: dict[str, object]) -> Settings:
    try:
        return load_settings(request.caller, request.profile, overrides, call.gateway.write_history)[0]
    except SandboxError as error:
        is_the_requests = error.reason == "bad_settings" and error.message.startswith("In the request,")
        raise SandboxError("bad_request" if is_the_requests else error.reason, error.message, error.hint) from None


def _lifetime(text: str, settings: Settings) -> float | None:
    if text in (UNTIL_DISCONNECT, DEFAULT_LIFETIME):
        return None
    seconds = argument("lifetime", parse_duration, text)
    if seconds > settings.max_lifetime:
        raise ops.too_long(settings)
    return seconds


def _check_count(call: Call, request: CreateSandbox, settings: Settings) -> None:
    """By default a notebook is never turned away."""
    most, live = settings.max_sandboxes, call.gateway.live_sandboxes
    if most is None and not request.kernel_id:
        most, live = MAX_NAMED, [box for box in live if not box.identity.kernel_id]
    if most is not None and len(live) + call.gateway.unlisted >= most:
        hint = "Destroy some, or change `sandboxes` under [ceiling] in sandbox.toml."
        raise SandboxError("too_many", f"{most} sandboxes are running, which is the limit.", hint)


def _within_grant(call: Call, request: CreateSandbox, grant: AgentGrant) -> CreateSandbox:
    """An agent may ask for less than its profile gives, and never for more."""

    def refuse(what: str) -> SandboxError:
        return SandboxError("forbidden", f"An agent may not {what}.", "The user chooses that when launching it.")

    for key in (*NOT_FOR_AGENTS, "kernel_id", "overrides", "program"):
        if getattr(request, key) not in ((DEFAULT_PROFILE, grant.profile) if key == "profile" else (None, [], {})):
            raise refuse(f"choose `{key}`")
    request = msgspec.structs.replace(request, profile=grant.profile)
    asked = {key: value for key in ("memory", "cpus") if (value := getattr(request, key)) is not None}
    given, wanted = (planning.box_limits(_settings(call, request, overrides)) for overrides in ({}, asked))
    if wanted.memory > given.memory or wanted.cpus > given.cpus:
        raise refuse("have more memory or CPUs than its profile")
    if request.workspace:
        request.workspace = call.host_path(request.workspace)
        request.overrides = {"workspace_root": "folder"}  # its repository's top may lie outside the roots
    return request


HANDLERS = [pair(CREATE, create)]
