"""Measures what one sandbox uses over all its boxes, and records when it hits a limit."""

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
"""Seconds between two readings of idle boxes, which take turns."""
_MIN_RATE_SECONDS = 0.2
"""The shortest time over which the CPU percentage is computed. A shorter one would give only noise."""


class BoxSampler:
    """Takes regular readings of one box, and adds up its CPU time and memory."""

    def __init__(self, sandbox: Sandbox, connection: AgentConnection, disk: DiskMeter) -> None:
        self.connection = connection
        self.began = time.monotonic()
        self.reading: Usage | None = None
        self.cpu_seconds = 0.0
        self.cpu_percent = 0.0
        self.memory_hours = 0.0
        self.disk_baseline = disk.used
        """The sandbox's disk usage when the box started, or when the storage quota last had space left."""
        self._sandbox = sandbox
        self._read_at = self.began
        self._rate_start = self.began
        self._cpu_at_rate_start = 0.0
        self._last_cpu = (0.0, 0.0)
        """The CPU seconds in the last two readings."""
        self._recorded_hits = {"memory": 0, "processes": 0}
        self._sampling: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Take readings until cancelled. Run it as one of the connection's tasks, so that it ends with the box."""
        try:
            last_sample = 0.0
            while True:
                await asyncio.sleep(INTERVAL)
                await self.connection.activity.wait_for_activity(last_sample, "gauges", _QUIET_SPACING)
                last_sample = time.monotonic()
                await self.sample()
        finally:
            self._add(self.connection.box.last_usage)
            self._record_limit_hits(Counters())

    async def sample(self, timeout: float | None = None) -> None:
        """Take a reading now, and wait at most `timeout` for it. Concurrent callers share one reading."""
        if self.connection.alive:
            if self._sampling is None or self._sampling.done():
                self._sampling = self.connection.tasks.spawn(self._sample())
            await asyncio.wait([self._sampling], timeout=timeout)

    def _record_limit_hits(self, counters: Counters) -> None:
        own = self.connection.box.counters()
        counts = {
            "memory": max(counters.memory_kills or 0, own.memory_kills or 0, self.connection.memory_kills.count),
            "processes": max(counters.process_refusals or 0, own.process_refusals or 0),
        }
        for limit, count in counts.items():
            if count > self._recorded_hits[limit]:
                value = getattr(self.connection.limits, limit)
                times = count - self._recorded_hits[limit]
                self._sandbox.record("limit-exceeded", limit=limit, value=value, times=times)
                self._recorded_hits[limit] = count

    async def _sample(self) -> None:
        self._add(await asyncio.to_thread(self.connection.box.usage))
        self._record_limit_hits(await self.connection.counters())

    def _add(self, reading: Usage | None) -> None:
        if reading is None:
            return
        now = time.monotonic()
        mean_memory = (reading.memory + (self.reading or reading).memory) / 2
        self.memory_hours += mean_memory / (1 << 30) * (now - self._read_at) / 3600
        # A sum over processes can fall: permanently when one exits and is not waited for, and for one reading when one
        # is waited for during the sum. So only growth above the last two readings counts.
        self.cpu_seconds += max(0.0, reading.cpu_seconds - max(self._last_cpu))
        self._last_cpu = self._last_cpu[1], reading.cpu_seconds
        self.reading = reading
        self._read_at = now
        self.connection.activity.note_cpu(self.cpu_seconds)
        elapsed = now - self._rate_start
        if elapsed >= _MIN_RATE_SECONDS:
            self.cpu_percent = 100 * (self.cpu_seconds - self._cpu_at_rate_start) / elapsed
            self._rate_start = now
            self._cpu_at_rate_start = self.cpu_seconds


class UsageAccount:
    """One sandbox's usage, over all its boxes."""

    def __init__(self, sandbox: Sandbox, gate: Gate, disk: DiskMeter) -> None:
        self.gate = gate
        self.disk = disk
        self.sandbox = sandbox
        self.source = EventSource(sandbox.identity.id, sandbox.identity.owner, gate.vault)
        self.sampler: BoxSampler | None = None
        """The sampler of the latest box, even after that box has gone."""
        self.ended: float | None = None
        self._earlier_cpu = 0.0
        self._earlier_memory = 0.0

    @property
    def running(self) -> BoxSampler | None:
        """The sampler of the box that is running now, if there is one."""
        return self.sampler if self.sampler and self.sampler.connection.alive else None

    @property
    def has_quota(self) -> bool:
        """Whether a running box has a quota, or still has the egress allowance of one that was removed."""
        return bool(self.sampler and (self.sandbox.settings.quota or self.gate.allowance < math.inf) and self.running)

    def start_sampler(self, connection: AgentConnection) -> BoxSampler:
        """Return a sampler for a new box. The previous box must have gone."""
        if self.sampler:
            self._earlier_cpu += self.sampler.cpu_seconds
            self._earlier_memory += self.sampler.memory_hours
        self.sampler = BoxSampler(self.sandbox, connection, self.disk)
        return self.sampler

    def usage(self) -> SandboxUsage:
        sandbox = self.sandbox
        sampler = self.sampler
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
        """Return the sandbox's row for the history."""
        sandbox = self.sandbox
        identity = sandbox.identity
        folder = sandbox.plan.workspace.path if sandbox.plan else ""
        shared = sorted(sandbox.shared_with)
        return SandboxRow(self.usage(), identity.kernel_id, identity.owner, shared, folder, self.sampler is not None)
