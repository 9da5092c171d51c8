"""The operations for seeing into sandboxes. None of them starts a box, or counts as using one."""

import asyncio
import calendar
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from ... import planning
from ...api import messages as m
from ...api import telemetry as i
from ...errors import SandboxError
from ...hostfs.settings_files import load_settings
from ...planning.remote_settings import apply_remote_policy
from ...policy.access import authorize
from ...policy.quotas import QuotaStatus
from ...policy.schema import DEFAULT_PROFILE
from ...policy.settings import Settings
from ...policy.values import parse_duration
from ...store import history_queries
from ...text import quoted
from ...version import __version__
from ..call import Call, argument, pair
from ..commands import ops
from ..lifecycle import create_ops
from ..lifecycle.lifetime import Lifetime
from ..monitor.monitor import BoxMonitor
from . import health
from .telemetry import SandboxTelemetry


async def stats(call: Call, request: m.Addressed) -> i.Stats:
    return await health.stats(call.sandbox.feature(SandboxTelemetry).account)


async def check(call: Call, request: m.Addressed) -> i.Health:
    sandbox, insight = call.sandbox, call.gateway.telemetry
    if sandbox.box is None:
        return i.Health(
            ok=False, warnings=[i.HealthWarning("starting", "The sandbox is starting.", "Try again in a moment.")]
        )
    found, fault = await asyncio.gather(stats(call, request), health.probe(sandbox.box.connection))
    quota_statuses, trouble = [], insight.recorder.trouble
    try:
        quotas = sandbox.settings.quota
        quota_statuses = await insight.quota_statuses(sandbox.identity.owner, quotas, fresh=not call.principal.sandbox)
    except SandboxError as error:
        trouble = error
    warnings = [*filter(None, [fault]), *health.concerns(found, quota_statuses, sandbox.feature(Lifetime).deadline)]
    if trouble:
        warnings.append(
            i.HealthWarning("not_recorded", f"Events and use are not recorded. {trouble.message}", trouble.hint)
        )
    return i.Health(ok=fault is None, warnings=warnings)


async def info(call: Call, request: i.GetInfo) -> i.Info:
    settings = await _settings(call, request.caller, request.profile)
    settings = await asyncio.to_thread(apply_remote_policy, settings, request.caller.variables)
    found = await asyncio.to_thread(call.gateway.engines.list_engines, request.caller.variables)
    disk = min(filter(None, (settings.profile.disk, settings.limit_ceilings.get("disk"))), default=None)
    return i.Info(
        version=__version__,
        engines=[i.EngineInfo(name=name, found=is_here, runs_images=images) for name, is_here, images in found],
        regions=sorted(settings.regions),
        limits={
            **vars(planning.box_limits(settings)),
            "disk": disk,
            "lifetime": settings.max_lifetime,
            "sandboxes": settings.max_sandboxes or create_ops.MAX_NAMED,
        },
        pool=await call.gateway.pool.described(),
    )


async def usage(call: Call, request: i.GetUsage) -> i.Usage:
    insight, who = call.gateway.telemetry, call.principal
    settings = await _settings(call, request.caller, DEFAULT_PROFILE)
    live = [(account.running, account.sandbox.feature(BoxMonitor)) for account in insight.accounts.values()]
    await asyncio.gather(
        *(w for sampler, patrol in live if sampler for w in (sampler.sample(1), patrol.measure_disk(1)))
    )
    await insight.save()
    found = await insight.recorder.read(
        lambda history: history_queries.sandbox_usage(history, who.owner, who.agent, request.name)
    )
    if request.name is not None and not found:
        hint = "Leave the name out to list them all."
        raise SandboxError("not_found", f"There is no record of a sandbox {quoted(request.name)}.", hint)
    return i.Usage(
        sandboxes=found[max(0, len(found) - request.limit) :],
        total=history_queries.total_usage(found),
        quotas=list(map(_describe, await insight.quota_statuses(who.owner, settings.quota))),
    )


async def _settings(call: Call, caller: m.Caller, profile: str) -> Settings:
    profile = call.client.terms.profile if call.client.terms else profile
    return (await asyncio.to_thread(load_settings, caller, profile, {}, call.gateway.write_history))[0]


def _describe(standing: QuotaStatus) -> i.QuotaUsage:
    quota, renews = standing.quota, calendar.timegm(standing.renews.timetuple()) if standing.renews else None
    used, left = round(standing.used, 9), round(standing.left, 9)
    return i.QuotaUsage(name=quota.name, limit=quota.limit, used=used, left=left, period=quota.period, renews=renews)


_POLL = 0.25


async def of_one(call: Call, request: i.ReadEvents) -> i.Events:
    wanted, insight, sandbox = _selection(call, request), call.gateway.telemetry, call.addressed
    if sandbox:
        wanted = replace(wanted, sandbox=sandbox.identity.id, agent=None)
        if sampler := sandbox.feature(SandboxTelemetry).account.running:
            await sampler.sample(1)  # a limit may have acted a moment ago
    elif reference := request.sandbox:
        id = await insight.recorder.read(lambda history: history_queries.latest_id(history, wanted.owner, reference))
        if id is None:
            hint = "`jupyter sandbox usage` lists those that there is one of."
            raise SandboxError("not_found", f"There is no record of a sandbox {quoted(reference)}.", hint)
        wanted = replace(wanted, sandbox=id)
    elif request.folder:
        wanted = replace(wanted, folder=await asyncio.to_thread(os.path.realpath, request.folder))
    else:
        raise SandboxError("bad_request", "No sandbox is named.", "Name a sandbox, or a folder.")

    def goes_on() -> bool:
        if sandbox is None:
            return wanted.folder is not None
        if refusal := authorize(call.principal, i.EVENTS, sandbox.target):  # it has been taken back
            raise refusal
        return sandbox.identity.id in call.gateway.sandboxes

    return await _read(call, request, wanted, goes_on, as_items=request.follow and request.stream)


async def of_all(call: Call, request: i.FollowEvents) -> i.Events:
    return await _read(call, request, _selection(call, request), lambda: True, as_items=request.follow)


async def _read(
    call: Call,
    request: i.ReadEvents | i.FollowEvents,
    wanted: history_queries.EventFilter,
    goes_on: Callable[[], bool],
    as_items: bool,
) -> i.Events:
    recorder, seconds = call.gateway.telemetry.recorder, ops.seconds(request.timeout)
    deadline = None if seconds is None else time.monotonic() + seconds
    limit, after = request.limit, request.after
    # An agent's view depends on what is shared with it, which is in the record too.
    if recorder.has_events or wanted.agent:
        await call.gateway.telemetry.save()
    is_first = True
    while True:
        written, is_last = recorder.written, not goes_on()
        page = await recorder.read(lambda history: history_queries.read_events(history, wanted, limit, after))  # noqa: B023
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
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(written.wait(), _POLL)
        limit, after, is_first = i.MAX_PAGE if as_items or not limit else limit, page.cursor, False


def _selection(call: Call, request: i.ReadEvents | i.FollowEvents) -> history_queries.EventFilter:
    since = None if request.since is None else argument("`since`", _moment, request.since)
    return history_queries.EventFilter(call.principal.owner, call.principal.agent, kinds=request.kind, since=since)


def _moment(text: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(text.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    raise ValueError(f'{quoted(text)} is neither a time ago such as "10m" nor a date such as "2030-01-31T09:00Z"')


HANDLERS = [
    pair(i.STATS, stats),
    pair(i.HEALTH, check),
    pair(i.INFO, info),
    pair(i.USAGE, usage),
    pair(i.EVENTS, of_one),
    pair(i.ALL_EVENTS, of_all),
]
