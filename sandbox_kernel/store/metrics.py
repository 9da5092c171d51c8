"""The Prometheus metrics. Gateways write them to a database, so they can be read with no gateway running."""

from collections.abc import Mapping
from typing import NamedTuple

from ..api.paths import RuntimePaths, digest, machine_name
from .database import Database

_MIGRATIONS = (
    (
        """CREATE TABLE samples (
            gateway TEXT NOT NULL, name TEXT NOT NULL, label TEXT NOT NULL, value REAL NOT NULL,
            PRIMARY KEY (gateway, name, label))""",
    ),
)
_COUNTER_OWNER = ""
"""Stands in place of a gateway's id in the rows of counters, which all gateways add to."""

Samples = Mapping[tuple[str, str], float]
"""Values by the metric's name and its label's value."""


class Metric(NamedTuple):
    about: str
    label: str = ""
    values: tuple[str, ...] = ("",)
    """The label's values that are shown even before they are first counted, as 0."""


COUNTERS = {
    "starts": Metric("Sandboxes that were created.", "engine", ("bubblewrap", "docker")),
    "start_failures": Metric("Sandboxes that were refused, or did not start.", "reason", ("too_many",)),
    "start_seconds": Metric("Total time taken to create sandboxes, not counting the start of their kernels."),
    "pool_hits": Metric("Starts that took a warm box."),
    "pool_misses": Metric("Starts that found no warm box, with the pool on."),
    "denials": Metric("Blocked connections and refused calls.", "reason", ("not_allowed", "forbidden")),
    "limits_exceeded": Metric("Times that a sandbox reached a limit.", "limit", ("memory", "processes", "disk")),
    "cpu_seconds": Metric("CPU time that sandboxes have used."),
    "network_bytes": Metric("Network traffic of sandboxes.", "direction", ("sent", "received")),
}
GAUGES = {
    "gateways": Metric("Gateways that are running."),
    "sandboxes": Metric("Sandboxes that exist now.", "state", ("starting", "running", "stopped")),
    "memory_bytes": Metric("Memory that sandboxes use, not counting warm boxes and warm kernels."),
    "processes": Metric("Processes and threads in sandboxes."),
    "disk_bytes": Metric("Disk space that sandboxes have added."),
    "pool_spares": Metric("Warm boxes and warm kernels that are ready.", "kind", ("box", "kernel")),
    "pool_memory_bytes": Metric("Memory that warm boxes and warm kernels use."),
}


class Metrics(Database):
    """The file metrics.sqlite. Counters outlast the gateways, and gauges count only while their gateway runs."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "metrics.sqlite", _MIGRATIONS, is_log=True)
        self._paths = paths
        self._site = f"{digest(machine_name(), str(paths.runtime))}/"

    def write(self, gateway: str, added: Samples, gauges: Samples) -> None:
        """Add to the counters and replace a gateway's gauges. Also delete those of this machine's dead gateways."""
        stale = [id for id in self._gateways() if id == gateway or not self._paths.is_alive(id)]
        with self.transaction() as database:
            database.executemany("DELETE FROM samples WHERE gateway = ?", [(self._site + id,) for id in stale])
            database.executemany(
                "INSERT INTO samples VALUES (?,?,?,?) ON CONFLICT (gateway, name, label) DO UPDATE SET "
                "value = value + excluded.value",
                [
                    (owner, *key, value)
                    for owner, samples in ((_COUNTER_OWNER, added), (self._site + gateway, gauges))
                    for key, value in samples.items()
                ],
            )

    def read(self) -> Samples:
        """Return the counters, and the sum of each gauge over the gateways that run on this machine."""
        owners = [_COUNTER_OWNER, *(self._site + id for id in self._gateways() if self._paths.is_alive(id))]
        placeholders = ",".join("?" * len(owners))
        statement = (
            f"SELECT name, label, total(value) FROM samples WHERE gateway IN ({placeholders}) GROUP BY name, label"
        )
        return {(name, label): value for name, label, value in self.query(statement, *owners)}

    def _gateways(self) -> list[str]:
        owners = (owner for (owner,) in self.query("SELECT DISTINCT gateway FROM samples"))
        return [owner.removeprefix(self._site) for owner in owners if owner.startswith(self._site)]
