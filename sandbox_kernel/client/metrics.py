"""The gateways' metrics, as a Prometheus collector."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..api.paths import RuntimePaths
from ..store.metrics import COUNTERS, GAUGES, Metrics, Samples

PREFIX = "sandbox_kernel_"


class SandboxCollector(Collector):
    """A collector that reads the stored metrics. It never calls or starts a gateway."""

    def __init__(self) -> None:
        self._store = Metrics(RuntimePaths.locate())

    def describe(self) -> Iterator[Metric]:
        return _families({})

    def collect(self) -> Iterator[Metric]:
        """Return the metrics. Raise SandboxError if the store cannot be read."""
        return _families(self._store.read())


def _families(samples: Samples) -> Iterator[Metric]:
    for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
        for name, metric in table.items():
            family = kind(PREFIX + name, metric.about, labels=[metric.label] if metric.label else [])
            for value in sorted({*metric.values, *(value for sample_name, value in samples if sample_name == name)}):
                family.add_metric([value] if metric.label else [], samples.get((name, value), 0))
            yield family
