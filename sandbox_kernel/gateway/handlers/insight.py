"""The operations for seeing into sandboxes. None of them starts a box, or counts as using one."""

import asyncio
import calendar

from ... import engines, planning
from ...api import messages as m
from ...api import telemetry as i
from ...errors import SandboxError
from ...hostfs.settings_files import load_settings
from ...planning.remote_settings import apply_remote_policy
from ...policy.quotas import QuotaStatus
from ...policy.schema import DEFAULT_PROFILE
from ...policy.settings import Settings
from ...store import history_queries
from ...text import quoted
from ...version import __version__
from ..call import Call, pair
from ..insight import health
from ..lifetime import expiry
from . import creation


async def stats(call: Call, request: m.Addressed) -> i.Stats:
    return await health.stats(call.gateway.insight.account(call.sandbox))


async def check(call: Call, request: m.Addressed) -> i.Health:
    sandbox, insight = call.sandbox, call.gateway.insight
    if sandbox.link is None:
        return i.Health(
            ok=False, warnings=[i.HealthWarning("starting", "The sandbox is starting.", "Try again in a moment.")]
        )
    found, fault = await asyncio.gather(stats(call, request), health.probe(sandbox.link))
    standings, trouble = [], insight.recorder.trouble
    try:
        quotas = sandbox.network.rules.settings.quota
        standings = await insight.standings(sandbox.identity.owner, quotas, fresh=not call.principal.sandbox)
    except SandboxError as error:
        trouble = error
    warnings = [*filter(None, [fault]), *health.concerns(found, standings, expiry(sandbox.expires, sandbox.activity))]
    if trouble:
        warnings.append(
            i.HealthWarning("not_recorded", f"Events and use are not recorded. {trouble.message}", trouble.hint)
        )
    return i.Health(ok=fault is None, warnings=warnings)


async def info(call: Call, request: i.GetInfo) -> i.Info:
    settings = await _settings(call, request.caller, request.profile)
    settings = await asyncio.to_thread(apply_remote_policy, settings, request.caller.variables)
    found = await asyncio.to_thread(engines.survey, request.caller.variables)
    disk = min(filter(None, (settings.profile.disk, settings.limit_ceilings.get("disk"))), default=None)
    return i.Info(
        version=__version__,
        engines=[i.EngineInfo(name=name, found=is_here, runs_images=images) for name, is_here, images in found],
        regions=sorted(settings.regions),
        limits={
            **vars(planning.box_limits(settings)),
            "disk": disk,
            "lifetime": settings.max_lifetime,
            "sandboxes": settings.max_sandboxes or creation.MAX_NAMED,
        },
        pool=await call.gateway.pool.described(),
    )


async def usage(call: Call, request: i.GetUsage) -> i.Usage:
    insight, who = call.gateway.insight, call.principal
    settings = await _settings(call, request.caller, DEFAULT_PROFILE)
    live = [(account.running, account.sandbox.patrol) for account in insight.accounts.values()]
    await asyncio.gather(*(w for gauge, patrol in live if gauge for w in (gauge.sample(1), patrol.measure_disk(1))))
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
        quotas=list(map(_describe, await insight.standings(who.owner, settings.quota))),
    )


async def _settings(call: Call, caller: m.Caller, profile: str) -> Settings:
    profile = call.client.terms.profile if call.client.terms else profile
    return (await asyncio.to_thread(load_settings, caller, profile, {}, call.gateway.marks))[0]


def _describe(standing: QuotaStatus) -> i.QuotaUsage:
    quota, renews = standing.quota, calendar.timegm(standing.renews.timetuple()) if standing.renews else None
    used, left = round(standing.used, 9), round(standing.left, 9)
    return i.QuotaUsage(name=quota.name, limit=quota.limit, used=used, left=left, period=quota.period, renews=renews)


HANDLERS = [pair(i.STATS, stats), pair(i.HEALTH, check), pair(i.INFO, info), pair(i.USAGE, usage)]
