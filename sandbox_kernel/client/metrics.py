"""The gateways' figures, in Prometheus's terms."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..api.paths import RuntimePaths
from ..store.metrics import COUNTERS, GAUGES, Metrics, Samples

PREFIX = "sandbox_kernel_"


class SandboxCollector(Collector):
    """It reads a file, and never calls a gateway."""

    def __init__(self) -> None:
        self._record = Metrics(RuntimePaths.locate())

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        """Raises SandboxError."""
        return _families(self._record.read())


def _families(samples: Samples) -> Iterator[Metric]:
    for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
        for name, metric in table.items():
            family = kind(PREFIX + name, metric.about, labels=[metric.label] if metric.label else [])
            for value in sorted({*metric.values, *(value for of, value in samples if of == name)}):
                family.add_metric([value] if metric.label else [], samples.get((name, value), 0))
            yield family
