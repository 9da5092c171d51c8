"""A sandbox's present figures, and what in them deserves a warning."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from ...api.telemetry import HealthWarning, Stats
from ...errors import SandboxError, still_starting
from ...policy.quotas import QuotaStatus
from ...text import format_size
from ..box.connection import AgentConnection
from ..monitor.monitor import BoxMonitor
from ..pool.warm_start import WarmStart
from .usage import UsageAccount

NEAR = 0.9
ENDING_SOON = 120.0
PATIENCE = 3.0
"""For anything that a guest or a daemon could hold up."""


async def stats(account: UsageAccount) -> Stats:
    """Starts no box. One that is not running has no memory and no processes."""
    sandbox, plan = account.sandbox, account.sandbox.plan
    if plan is None or account.sampler is None:
        raise still_starting()
    await asyncio.gather(account.sampler.sample(PATIENCE), sandbox.feature(BoxMonitor).measure_disk(1))
    sampler, usage, limits = account.running, account.usage(), plan.box.spec.limits
    reading, last = sampler.reading if sampler else None, account.sampler.reading
    processes = reading.processes if reading else 0
    if sampler and processes is None:
        with contextlib.suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(1):
                processes = min(max(0, (await sampler.connection.ask("counters", {"threads": True})).threads), 1 << 31)
    held = reading.memory if reading else 0
    spare = min(sandbox.feature(WarmStart).memory, held)
    return Stats(
        id=usage.id,
        name=usage.name,
        state=sandbox.status,
        uptime=round(time.monotonic() - sampler.began, 1) if sampler else 0.0,
        cpu_seconds=usage.cpu_seconds,
        cpu_percent=round(sampler.cpu_percent, 1) if sampler else 0.0,
        cpus=limits.cpus,
        memory=held - spare,
        spare_memory=spare,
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


async def probe(connection: AgentConnection) -> HealthWarning | None:
    """None if the agent answers."""
    try:
        async with asyncio.timeout(PATIENCE):
            await connection.ask("counters", {})
    except (TimeoutError, SandboxError) as error:
        if not connection.alive:
            lost = connection.lost()
            return HealthWarning("sandbox_lost", lost.message, lost.hint)
        if isinstance(error, SandboxError):
            return HealthWarning("not_answering", error.message, error.hint)
        hint = "It may be short of CPU or memory. If this lasts, `reset` it, which also removes what was installed."
        return HealthWarning("not_answering", f"The sandbox did not answer within {PATIENCE:g} s.", hint)
    return None


def concerns(found: Stats, quota_statuses: list[QuotaStatus], expires: float | None) -> Iterator[HealthWarning]:
    for key, used, limit, remedy in (
        ("memory", found.memory + found.spare_memory, found.memory_limit, "Free some (files in /tmp count too)"),
        ("processes", found.processes, found.process_limit, "End some (threads count too)"),
        ("disk", found.disk, found.disk_limit, "Delete some files"),
    ):
        if used >= NEAR * limit:
            show = str if key == "processes" else format_size
            yield HealthWarning(
                f"near_{key}",
                f"The sandbox is near its limit of {key}: {show(used)} of {show(limit)}.",
                f"{remedy}, or raise `{key}` in sandbox.toml and start it again.",
            )
    for standing in quota_statuses:
        if standing.used >= NEAR * standing.quota.limit:
            reason, state = ("near_quota", "nearly used up") if standing.left else ("quota_exceeded", "used up")
            yield HealthWarning(
                reason, f"The {standing.quota.name} quota is {state}: {standing.figures}.", standing.hint
            )
    if expires is not None and (left := expires - time.time()) < ENDING_SOON:
        hint = f"To keep it, run `jupyter sandbox extend {found.name} 30m`."
        yield HealthWarning("ending_soon", f"The sandbox ends in {max(0, left):.0f} s.", hint)
