"""Creating a sandbox, within the ceiling and the rights that an MCP client was granted."""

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
from ...policy.values import argument, parse_duration
from ..call import Call, pair
from ..children.tree import ChildReservation
from ..network import env_ops
from ..network import ops as network
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from ..snapshots import ops as snapshots
from . import ops
from .lifetime import Lifetime

MAX_NAMED = 64
"""The most sandboxes other than kernels', if the ceiling sets no limit."""
_PROFILE_KEYS = ("region", "image", "memory", "cpus", "allow_net", "snapshot", "volumes", "env")
"""The fields of a request that override the profile's keys of the same name."""


async def create(call: Call, request: CreateSandbox) -> Status:
    """Create a sandbox. One for an MCP client also gets the rules and secrets of that client's grant."""
    if grant := call.client.grant:
        request = await asyncio.to_thread(_within_grant, call, request, grant)
    keys = {key: value for key in _PROFILE_KEYS if (value := getattr(request, key)) not in (None, {})}
    request.overrides = request.overrides | keys

    async def set_up(inner: Call) -> None:
        plan = inner.sandbox.plan
        base = inner.sandbox.layer.base
        network.refuse_beyond_ceiling(inner.sandbox.feature(Network))
        if grant and plan and plan.workspace.shared:  # an unsafe folder is replaced by a dedicated one
            await asyncio.to_thread(call.host_path, plan.workspace.path)
        if grant and base and request.snapshot:
            snapshots.check_lock(inner, base)
        if grant and grant.allow_net and request.allow_net is None:
            await network.allow(inner, n.AllowRules(rules=grant.allow_net))
        for name, secret in (grant or request).secrets.items():
            await env_ops.set_secret(inner, n.SetSecret(name=name, **msgspec.structs.asdict(secret)))

    return await start(call, request, set_up=set_up)


async def start(
    call: Call,
    request: CreateSandbox,
    prepare: Callable[[Sandbox], None] | None = None,
    set_up: Callable[[Call], Awaitable[None]] | None = None,
    reservation: ChildReservation | None = None,
) -> Status:
    """Check a request, start its sandbox and set its lifetime. If any step fails, the sandbox is destroyed.

    `prepare` is called before the first plan is made, and `set_up` once the first box runs. A `reservation` makes the
    sandbox a child.
    """
    began = time.monotonic()
    counts = call.gateway.telemetry.counts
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
    if request.name == "default" and call.principal.agent:  # the user's commands that name no sandbox would go to it
        message = "The name 'default' is reserved for each caller's default sandbox."
        raise SandboxError("name_taken", message, "Pick another name.")
    settings = await asyncio.to_thread(_settings, call, request, request.overrides)
    lifetime = _lifetime(request.lifetime, settings)
    _check_count(call, request, settings)
    return lifetime


def _settings(call: Call, request: CreateSandbox, overrides: dict[str, object]) -> Settings:
    """Read a request's settings. A wrong value in the request itself is a `bad_request`. This blocks."""
    try:
        return load_settings(request.caller, request.profile, overrides, call.gateway.write_history)[0]
    except SandboxError as error:
        if error.reason == "bad_settings" and error.message.startswith("In the request,"):
            raise SandboxError("bad_request", error.message, error.hint) from None
        raise


def _lifetime(text: str, settings: Settings) -> float | None:
    if text in (UNTIL_DISCONNECT, DEFAULT_LIFETIME):
        return None
    seconds = argument("lifetime", parse_duration, text)
    if seconds > settings.max_lifetime:
        raise ops.too_long(settings)
    return seconds


def _check_count(call: Call, request: CreateSandbox, settings: Settings) -> None:
    """Refuse one sandbox too many. Without a ceiling, kernels' sandboxes are neither counted nor refused."""
    most = settings.max_sandboxes
    live = call.gateway.live_sandboxes
    if most is None and not request.kernel_id:
        most = MAX_NAMED
        live = [sandbox for sandbox in live if not sandbox.identity.kernel_id]
    if most is not None and len(live) + call.gateway.unlisted >= most:
        hint = "Destroy some, or change `sandboxes` under [ceiling] in sandbox.toml."
        raise SandboxError("too_many", f"{most} sandboxes are running, which is the limit.", hint)


def _within_grant(call: Call, request: CreateSandbox, grant: AgentGrant) -> CreateSandbox:
    """Limit an MCP client's request to its grant. It may ask for less than its profile gives, but not for more."""

    def refuse(what: str) -> SandboxError:
        return SandboxError("forbidden", f"An agent may not {what}.", "The user chooses that when launching it.")

    for key in (*NOT_FOR_AGENTS, "kernel_id", "overrides", "program"):
        allowed: tuple[object, ...] = (DEFAULT_PROFILE, grant.profile) if key == "profile" else (None, [], {})
        if getattr(request, key) not in allowed:
            raise refuse(f"choose `{key}`")
    request = msgspec.structs.replace(request, profile=grant.profile)
    asked = {key: value for key in ("memory", "cpus") if (value := getattr(request, key)) is not None}
    given = planning.box_limits(_settings(call, request, {}))
    wanted = planning.box_limits(_settings(call, request, asked))
    if wanted.memory > given.memory or wanted.cpus > given.cpus:
        raise refuse("have more memory or CPUs than its profile")
    if request.workspace:
        request.workspace = call.host_path(request.workspace)
        request.overrides = {"workspace_root": "folder"}  # the top of its repository may be outside the roots
    return request


HANDLERS = [pair(CREATE, create)]
