"""Writing this gateway's figures where Prometheus's readers find them."""

import asyncio
from collections import Counter

from ..aio import to_thread_uncancellable
from ..engines.poller import POLLER
from ..errors import SandboxError
from ..store.metrics import Metrics, Samples
from .gateway import Gateway
from .pool.warm_start import WarmStart

_BATCH = 1.0
_INTERVAL = 4.0


class MetricsExporter:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._counts = gateway, gateway.telemetry.counts
        self._record = Metrics(gateway.places)
        self._gauges: Samples = {}
        self._hits = self._misses = 0

    async def run(self) -> None:
        """Cancel it once the gateway's sandboxes have gone, and then call `finish`."""
        while True:
            await asyncio.sleep(_BATCH)
            await self._write(await self._present())
            await POLLER.wait((), self._counts.has_news, _INTERVAL)

    async def finish(self) -> None:
        await self._write({})

    async def _present(self) -> Samples:
        pool, gauges = await self._gateway.pool.describe(), Counter({("gateways", ""): 1})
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
        """Counts that cannot be written wait for the next time."""
        counts, pool = self._counts, self._gateway.pool
        counts.add("pool_hits", "", pool.hits - self._hits)
        counts.add("pool_misses", "", pool.misses - self._misses)
        self._hits, self._misses, added = pool.hits, pool.misses, dict(counts.unwritten)
        if added or gauges != self._gauges:
            counts.unwritten.clear()
            try:
                await to_thread_uncancellable(self._record.write, self._gateway.id, added, gauges)
                self._gauges = gauges
            except SandboxError:
                for key, amount in added.items():
                    counts.unwritten[key] += amount
