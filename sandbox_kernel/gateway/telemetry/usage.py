"""What one sandbox has used over all its boxes, and when its limits acted."""

import asyncio
import math
import time

from ...api.telemetry import SandboxUsage
from ...egress.gate import Gate
from ...engines import Counters, Usage
from ...store.history import SandboxRow
from ..box.connection import AgentConnection
from ..monitor.disk import DiskMeter
from ..sandbox.sandbox import Sandbox
from .recorder import EventSource

INTERVAL = 1.0
_QUIET_SPACING = 0.25
"""Between two readings of boxes that had done nothing when they were last read. They take turns."""
_SHORTEST_SPAN = 0.2
"""For a rate that is more than noise."""


class BoxSampler:
    """One box's readings."""

    def __init__(self, sandbox: Sandbox, connection: AgentConnection, disk: DiskMeter) -> None:
        self.connection = connection
        self.began = time.monotonic()
        self.reading: Usage | None = None
        self.cpu_seconds = self.cpu_percent = self.memory_hours = 0.0
        self.disk_mark = disk.used
        """What the sandbox held when the box began, or when there was last room in the storage quota."""
        self._sandbox = sandbox
        self._read_at = self.began
        self._span = self.began, 0.0
        self._last_cpu = 0.0, 0.0
        self._counted = {"memory": 0, "processes": 0}
        self._sampling: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """As one of the link's tasks, so it is cancelled once the box has gone."""
        try:
            looked = 0.0
            while True:
                await asyncio.sleep(INTERVAL)
                await self.connection.activity.wait_for_activity(looked, "gauges", _QUIET_SPACING)
                looked = time.monotonic()
                await self.sample()
        finally:
            self._add(self.connection.box.last_usage)
            self.notice(Counters())

    async def sample(self, patience: float | None = None) -> None:
        """Callers share one reading, which goes on if they stop waiting."""
        if self.connection.alive:
            if self._sampling is None or self._sampling.done():
                self._sampling = self.connection.tasks.spawn(self._sample())
            await asyncio.wait([self._sampling], timeout=patience)

    def notice(self, counters: Counters) -> None:
        own = self.connection.box.counters()
        counts = {
            "memory": max(counters.memory_kills or 0, own.memory_kills or 0, self.connection.memory_kills.count),
            "processes": max(counters.process_refusals or 0, own.process_refusals or 0),
        }
        for limit, count in counts.items():
            if count > self._counted[limit]:
                value, times = getattr(self.connection.limits, limit), count - self._counted[limit]
                self._sandbox.record("limit-exceeded", limit=limit, value=value, times=times)
                self._counted[limit] = count

    async def _sample(self) -> None:
        self._add(await asyncio.to_thread(self.connection.box.usage))
        self.notice(await self.connection.counters())

    def _add(self, reading: Usage | None) -> None:
        if reading is None:
            return
        now = time.monotonic()
        held = (reading.memory + (self.reading or reading).memory) / 2
        self.memory_hours += held / (1 << 30) * (now - self._read_at) / 3600
        # A sum of processes falls for good when one leaves with nothing waiting for it, and for one reading
        # when one is waited for while they are being added up.
        self.cpu_seconds += max(0.0, reading.cpu_seconds - max(self._last_cpu))
        self._last_cpu = self._last_cpu[1], reading.cpu_seconds
        self.reading, self._read_at = reading, now
        self.connection.activity.note_cpu(self.cpu_seconds)
        if (span := now - self._span[0]) >= _SHORTEST_SPAN:
            self.cpu_percent, self._span = 100 * (self.cpu_seconds - self._span[1]) / span, (now, self.cpu_seconds)


class UsageAccount:
    def __init__(self, sandbox: Sandbox, gate: Gate, disk: DiskMeter) -> None:
        self.gate = gate
        self.disk = disk
        self.sandbox = sandbox
        self.source = EventSource(sandbox.identity.id, sandbox.identity.owner, gate.vault)
        self.sampler: BoxSampler | None = None
        self.ended: float | None = None
        self._earlier_cpu = self._earlier_memory = 0.0

    @property
    def running(self) -> BoxSampler | None:
        return self.sampler if self.sampler and self.sampler.connection.alive else None

    @property
    def has_quota(self) -> bool:
        """Or its box still has the ration of one."""
        return bool(self.sampler and (self.sandbox.settings.quota or self.gate.allowance < math.inf) and self.running)

    def begin(self, connection: AgentConnection) -> BoxSampler:
        """Call it once the last box has gone."""
        if self.sampler:
            self._earlier_cpu += self.sampler.cpu_seconds
            self._earlier_memory += self.sampler.memory_hours
        self.sampler = BoxSampler(self.sandbox, connection, self.disk)
        return self.sampler

    def usage(self) -> SandboxUsage:
        sandbox, sampler = self.sandbox, self.sampler
        return SandboxUsage(
            id=sandbox.identity.id,
            name=sandbox.identity.name,
            agent=sandbox.identity.agent,
            created=sandbox.created,
            ended=self.ended,
            cpu_seconds=round(self._earlier_cpu + (sampler.cpu_seconds if sampler else 0), 3),
            memory_hours=round(self._earlier_memory + (sampler.memory_hours if sampler else 0), 9),
            sent=self.gate.carried.sent,
            received=self.gate.carried.received,
            storage=self.disk.used,
        )

    def row(self) -> SandboxRow:
        sandbox, identity = self.sandbox, self.sandbox.identity
        folder = sandbox.plan.workspace.path if sandbox.plan else ""
        shared = sorted(sandbox.shared_with)
        return SandboxRow(self.usage(), identity.kernel_id, identity.owner, shared, folder, self.sampler is not None)
