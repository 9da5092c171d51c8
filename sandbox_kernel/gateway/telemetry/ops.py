"""The operations that report on sandboxes. None of them starts a box, or counts as activity."""

import asyncio
import calendar
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from ... import planning
from ...aio import wait_at_most
from ...api import messages as m
from ...api import telemetry as i
from ...api.telemetry import HealthWarning, Stats
from ...errors import SandboxError, still_starting
from ...hostfs.settings_files import load_settings
from ...planning.remote_settings import apply_remote_policy
from ...policy.access import authorize
from ...policy.quotas import QuotaStatus
from ...policy.schema import DEFAULT_PROFILE
from ...policy.settings import Settings
from ...policy.values import argument, parse_duration
from ...store.history import EventFilter, total_usage
from ...text import format_size, quoted
from ...version import __version__
from ..box.connection import AgentConnection
from ..call import Call, pair
from ..commands import ops
from ..lifecycle import create_ops
from ..lifecycle.lifetime import Lifetime
from ..lifecycle.moves import MoveFollower
from ..monitor.monitor import BoxMonitor
from ..pool.warm_start import WarmStart
from .telemetry import SandboxTelemetry

_POLL_SECONDS = 0.25
_NEAR_LIMIT = 0.9
_ENDING_SOON_SECONDS = 120.0
_WAIT_SECONDS = 3.0
"""How long to wait for anything that a guest or an engine's daemon could delay."""


async def stats(call: Call, request: m.Addressed) -> Stats:
    """Return a sandbox's figures without starting a box. A stopped sandbox has no memory and no processes."""
    sandbox = call.sandbox
    account = sandbox.feature(SandboxTelemetry).account
    plan = sandbox.plan
    if plan is None or account.sampler is None:
        raise still_starting()
    await asyncio.gather(account.sampler.sample(_WAIT_SECONDS), sandbox.feature(BoxMonitor).measure_disk(1))
    sampler = account.running
    usage = account.usage()
    limits = plan.box.spec.limits
    reading = sampler.reading if sampler else None
    last = account.sampler.reading
    processes = reading.processes if reading else 0
    if sampler and processes is None:
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(1):
                processes = min(max(0, (await sampler.connection.ask("counters", {"threads": True})).threads), 1 << 31)
    memory = reading.memory if reading else 0
    warm_memory = min(sandbox.feature(WarmStart).memory, memory)
    return Stats(
        id=usage.id,
        name=usage.name,
        state=sandbox.status,
        uptime=round(time.monotonic() - sampler.began, 1) if sampler else 0.0,
        cpu_seconds=usage.cpu_seconds,
        cpu_percent=round(sampler.cpu_percent, 1) if sampler else 0.0,
        cpus=limits.cpus,
        memory=memory - warm_memory,
        spare_memory=warm_memory,
        memory_limit=limits.memory,
        processes=processes or 0,
        process_limit=limits.processes,
        disk=usage.storage,
        disk_limit=plan.disk,
        sent=usage.sent,
        received=usage.received,
        connections=len(account.gate.connections),
        best_effort=[*sorted(last.estimated if last else ("cpu", "memory", "processes")), "disk"],
    )


async def health(call: Call, request: m.Addressed) -> i.Health:
    sandbox = call.sandbox
    telemetry = call.gateway.telemetry
    if sandbox.box is None:
        return i.Health(
            ok=False, warnings=[HealthWarning("starting", "The sandbox is starting.", "Try again in a moment.")]
        )
    found, fault = await asyncio.gather(stats(call, request), _probe(sandbox.box.connection))
    quota_statuses = []
    write_error = telemetry.recorder.write_error
    try:
        quotas = sandbox.settings.quota
        quota_statuses = await telemetry.quota_statuses(
            sandbox.identity.owner, quotas, fresh=not call.principal.sandbox
        )
    except SandboxError as error:
        write_error = error
    warnings = [*filter(None, [fault]), *_limit_warnings(found, quota_statuses, sandbox.feature(Lifetime).deadline)]
    warnings += sandbox.feature(MoveFollower).missing_paths().values()
    if write_error:
        warnings.append(
            HealthWarning("not_recorded", f"Events and use are not recorded. {write_error.message}", write_error.hint)
        )
    return i.Health(ok=fault is None, warnings=warnings)


async def info(call: Call, request: i.GetInfo) -> i.Info:
    settings = await _settings(call, request.caller, request.profile)
    settings = await asyncio.to_thread(apply_remote_policy, settings, request.caller.variables)
    found = await asyncio.to_thread(call.gateway.engines.list_engines, request.caller.variables)
    disk = min(filter(None, (settings.profile.disk, settings.limit_ceilings.get("disk"))), default=None)
    return i.Info(
        version=__version__,
        engines=[i.EngineInfo(name=name, found=is_found, runs_images=images) for name, is_found, images in found],
        regions=sorted(settings.regions),
        limits={
            **vars(planning.box_limits(settings)),
            "disk": disk,
            "lifetime": settings.max_lifetime,
            "sandboxes": settings.max_sandboxes or create_ops.MAX_NAMED,
        },
        pool=await call.gateway.pool.describe(),
    )


async def usage(call: Call, request: i.GetUsage) -> i.Usage:
    telemetry = call.gateway.telemetry
    principal = call.principal
    settings = await _settings(call, request.caller, DEFAULT_PROFILE)
    readings: list[Awaitable[object]] = []
    for account in telemetry.accounts.values():
        if sampler := account.running:
            readings += [sampler.sample(1), account.sandbox.feature(BoxMonitor).measure_disk(1)]
    await asyncio.gather(*readings)
    await telemetry.save()
    found = await telemetry.recorder.read(
        lambda history: history.sandbox_usage(principal.owner, principal.agent, request.name)
    )
    if request.name is not None and not found:
        hint = "Leave the name out to list them all."
        raise SandboxError("not_found", f"There is no record of a sandbox {quoted(request.name)}.", hint)
    return i.Usage(
        sandboxes=found[max(0, len(found) - request.limit) :],
        total=total_usage(found),
        quotas=list(map(_describe_quota, await telemetry.quota_statuses(principal.owner, settings.quota))),
    )


async def _settings(call: Call, caller: m.Caller, profile: str) -> Settings:
    profile = call.client.grant.profile if call.client.grant else profile
    return (await asyncio.to_thread(load_settings, caller, profile, {}, call.gateway.write_history))[0]


def _describe_quota(status: QuotaStatus) -> i.QuotaUsage:
    quota = status.quota
    renews = calendar.timegm(status.renews.timetuple()) if status.renews else None
    used = round(status.used, 9)
    left = round(status.left, 9)
    return i.QuotaUsage(name=quota.name, limit=quota.limit, used=used, left=left, period=quota.period, renews=renews)


async def sandbox_events(call: Call, request: i.ReadEvents) -> i.Events:
    """Read the events of a live sandbox, of an ended one, or of a folder."""
    selected = _event_filter(call, request)
    telemetry = call.gateway.telemetry
    sandbox = call.addressed
    if sandbox:
        selected = replace(selected, sandbox=sandbox.identity.id, agent=None)
        if sampler := sandbox.feature(SandboxTelemetry).account.running:
            await sampler.sample(1)  # a limit may have acted a moment ago
    elif reference := request.sandbox:
        id = await telemetry.recorder.read(lambda history: history.latest_id(selected.owner, reference))
        if id is None:
            hint = "`jupyter sandbox usage` lists the sandboxes that have a record."
            raise SandboxError("not_found", f"There is no record of a sandbox {quoted(reference)}.", hint)
        selected = replace(selected, sandbox=id)
    elif request.folder:
        selected = replace(selected, folder=await asyncio.to_thread(os.path.realpath, request.folder))
    else:
        raise SandboxError("bad_request", "No sandbox is named.", "Name a sandbox, or a folder.")

    def should_continue() -> bool:
        if sandbox is None:
            return selected.folder is not None
        if refusal := authorize(call.principal, i.EVENTS, sandbox.target):  # the caller's access has been revoked
            raise refusal
        return sandbox.identity.id in call.gateway.sandboxes

    return await _read_events(call, request, selected, should_continue, as_items=request.follow and request.stream)


async def all_events(call: Call, request: i.FollowEvents) -> i.Events:
    return await _read_events(call, request, _event_filter(call, request), lambda: True, as_items=request.follow)


async def _read_events(
    call: Call,
    request: i.ReadEvents | i.FollowEvents,
    selected: EventFilter,
    should_continue: Callable[[], bool],
    as_items: bool,
) -> i.Events:
    """Return a page of events. With `as_items`, emit each event until `should_continue` returns False."""
    recorder = call.gateway.telemetry.recorder
    seconds = ops.seconds(request.timeout)
    deadline = None if seconds is None else time.monotonic() + seconds
    limit = request.limit
    after = request.after
    # What an MCP client may see depends on what is shared with it, and that is stored in the history too.
    if recorder.has_events or selected.agent:
        await call.gateway.telemetry.save()
    is_first = True
    while True:
        written = recorder.written
        is_last = not should_continue()
        page = await recorder.read(lambda history: history.read_events(selected, limit, after))  # noqa: B023
        if as_items:
            if is_first:
                await call.emit(m.Event(ready=True))
            for event in page.events:
                await call.emit(m.Event(item=event))
        elif page.events or not request.follow:
            return page
        is_behind = after is not None and len(page.events) == limit
        if (is_last and not is_behind) or (deadline is not None and time.monotonic() >= deadline):
            return i.Events([], page.cursor)
        if not is_behind:
            await wait_at_most(_POLL_SECONDS, written.wait())
        if as_items or not limit:
            limit = i.MAX_PAGE
        after = page.cursor
        is_first = False


def _event_filter(call: Call, request: i.ReadEvents | i.FollowEvents) -> EventFilter:
    since = None if request.since is None else argument("`since`", _parse_time, request.since)
    return EventFilter(call.principal.owner, call.principal.agent, kinds=request.kind, since=since)


def _parse_time(text: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(text.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    raise ValueError(f'{quoted(text)} is neither a time ago such as "10m" nor a date such as "2030-01-31T09:00Z"')


async def _probe(connection: AgentConnection) -> HealthWarning | None:
    """Check that the guest agent answers. Return a warning if it does not."""
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            await connection.ask("counters", {})
    except (TimeoutError, SandboxError) as error:
        if not connection.alive:
            lost = connection.lost()
            return HealthWarning("sandbox_lost", lost.message, lost.hint)
        if isinstance(error, SandboxError):
            return HealthWarning("not_answering", error.message, error.hint)
        hint = "It may be short of CPU or memory. If this lasts, `reset` it, which also removes what was installed."
        return HealthWarning("not_answering", f"The sandbox did not answer within {_WAIT_SECONDS:g} s.", hint)
    return None


def _limit_warnings(found: Stats, quota_statuses: list[QuotaStatus], expires: float | None) -> Iterator[HealthWarning]:
    """Yield a warning for each limit or quota that is nearly used up, and for a lifetime that ends soon."""
    for key, used, limit, remedy in (
        ("memory", found.memory + found.spare_memory, found.memory_limit, "Free some (files in /tmp count too)"),
        ("processes", found.processes, found.process_limit, "End some (threads count too)"),
        ("disk", found.disk, found.disk_limit, "Delete some files"),
    ):
        if used >= _NEAR_LIMIT * limit:
            show = str if key == "processes" else format_size
            yield HealthWarning(
                f"near_{key}",
                f"The sandbox is near its limit of {key}: {show(used)} of {show(limit)}.",
                f"{remedy}, or raise `{key}` in sandbox.toml and start it again.",
            )
    for status in quota_statuses:
        if status.used >= _NEAR_LIMIT * status.quota.limit:
            reason = "near_quota" if status.left else "quota_exceeded"
            state = "nearly used up" if status.left else "used up"
            yield HealthWarning(reason, f"The {status.quota.name} quota is {state}: {status.figures}.", status.hint)
    if expires is not None and (left := expires - time.time()) < _ENDING_SOON_SECONDS:
        hint = f"To keep it, run `jupyter sandbox extend {found.name} 30m`."
        yield HealthWarning("ending_soon", f"The sandbox ends in {max(0, left):.0f} s.", hint)


HANDLERS = [
    pair(i.STATS, stats),
    pair(i.HEALTH, health),
    pair(i.INFO, info),
    pair(i.USAGE, usage),
    pair(i.EVENTS, sandbox_events),
    pair(i.ALL_EVENTS, all_events),
]
