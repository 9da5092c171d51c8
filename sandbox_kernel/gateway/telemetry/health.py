"""A sandbox's current figures, and the warnings that they call for."""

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

_NEAR_LIMIT = 0.9
_ENDING_SOON_SECONDS = 120.0
_WAIT_SECONDS = 3.0
"""How long to wait for anything that a guest or an engine's daemon could delay."""


async def stats(account: UsageAccount) -> Stats:
    """Return a sandbox's figures without starting a box. A stopped sandbox has no memory and no processes."""
    sandbox = account.sandbox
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


async def probe(connection: AgentConnection) -> HealthWarning | None:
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


def concerns(found: Stats, quota_statuses: list[QuotaStatus], expires: float | None) -> Iterator[HealthWarning]:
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
