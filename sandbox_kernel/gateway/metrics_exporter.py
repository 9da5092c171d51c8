"""Writes this gateway's metrics to the store, from which they are served to Prometheus."""

import asyncio
import logging
from collections import Counter

from ..aio import to_thread_uncancellable
from ..engines.poller import POLLER
from ..errors import SandboxError
from ..store.metrics import Metrics, Samples
from .gateway import Gateway
from .pool.warm_start import WarmStart

log = logging.getLogger(__name__)

_BATCH_SECONDS = 1.0
_IDLE_SECONDS = 4.0


class MetricsExporter:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._counts = gateway.telemetry.counts
        self._store = Metrics(gateway.runtime_paths)
        self._gauges: Samples = {}
        self._hits = 0
        self._misses = 0

    async def run(self) -> None:
        """Write the metrics whenever they change. Cancel this once all sandboxes have gone, and then call `finish`."""
        while True:
            await asyncio.sleep(_BATCH_SECONDS)
            await self._write(await self._read_gauges())
            await POLLER.wait((), self._counts.changed, _IDLE_SECONDS)

    async def finish(self) -> None:
        """Write the last counts, and remove this gateway's gauges."""
        await self._write({})

    async def _read_gauges(self) -> Samples:
        pool = await self._gateway.pool.describe()
        gauges = Counter({("gateways", ""): 1})
        gauges.update({("pool_spares", "box"): pool.warm, ("pool_spares", "kernel"): pool.kernels})
        gauges["pool_memory_bytes", ""] = pool.memory
        gauges.update(("sandboxes", sandbox.status) for sandbox in self._gateway.live_sandboxes)
        for account in self._gateway.telemetry.accounts.values():
            gauges["disk_bytes", ""] += account.disk.used
            if (sampler := account.running) and (reading := sampler.reading):
                gauges["memory_bytes", ""] += max(0, reading.memory - account.sandbox.feature(WarmStart).memory)
                gauges["processes", ""] += reading.processes or 0
        return gauges

    async def _write(self, gauges: Samples) -> None:
        """Write the gauges and the new counts. If that fails, the counts are kept for the next call."""
        counts = self._counts
        pool = self._gateway.pool
        counts.add("pool_hits", "", pool.hits - self._hits)
        counts.add("pool_misses", "", pool.misses - self._misses)
        self._hits = pool.hits
        self._misses = pool.misses
        added = dict(counts.unwritten)
        if added or gauges != self._gauges:
            counts.unwritten.clear()
            try:
                await to_thread_uncancellable(self._store.write, self._gateway.id, added, gauges)
                self._gauges = gauges
            except SandboxError as error:
                log.debug("Could not write the metrics: %s", error.message)
                for key, amount in added.items():
                    counts.unwritten[key] += amount
