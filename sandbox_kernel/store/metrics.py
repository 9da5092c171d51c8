"""The figures for Prometheus. Gateways write them here, so that reading them needs none, and counts outlast each."""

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
_ALL = ""
"""In the place of a gateway's id, for counts."""

Samples = Mapping[tuple[str, str], float]
"""By the metric's name and its label's value."""


class Metric(NamedTuple):
    about: str
    label: str = ""
    values: tuple[str, ...] = ("",)
    """Those that are shown from the start, as 0."""


COUNTERS = {
    "starts": Metric("Sandboxes that were created.", "engine", ("bubblewrap", "docker")),
    "start_failures": Metric("Sandboxes that were refused, or did not start.", "reason", ("too_many",)),
    "start_seconds": Metric("The time that those that were created took, without their kernels' start."),
    "pool_hits": Metric("Starts that took a spare box."),
    "pool_misses": Metric("Starts that found no spare box, with the pool on."),
    "denials": Metric("Blocked connections and refused calls.", "reason", ("not_allowed", "forbidden")),
    "limits_exceeded": Metric("Times that a limit acted.", "limit", ("memory", "processes", "disk")),
    "cpu_seconds": Metric("CPU time that sandboxes have used."),
    "network_bytes": Metric("Sandboxes' traffic.", "direction", ("sent", "received")),
}
GAUGES = {
    "gateways": Metric("Gateways that are running."),
    "sandboxes": Metric("Sandboxes that there are.", "state", ("starting", "running", "stopped")),
    "memory_bytes": Metric("Memory that they use, without spares."),
    "processes": Metric("Their processes and threads."),
    "disk_bytes": Metric("What they have added to the disks."),
    "pool_spares": Metric("Spares that are ready.", "kind", ("box", "kernel")),
    "pool_memory_bytes": Metric("Memory that spares use."),
}


class Metrics(Database):
    def __init__(self, places: RuntimePaths) -> None:
        super().__init__(places.state / "metrics.sqlite", _MIGRATIONS, is_log=True)
        self._places = places
        self._site = f"{digest(machine_name(), str(places.runtime))}/"

    def write(self, gateway: str, added: Samples, gauges: Samples) -> None:
        """It also forgets the gauges of this machine's dead gateways."""
        dead = [id for id in self._gateways() if id == gateway or not self._places.is_alive(id)]
        with self.transaction() as database:
            database.executemany("DELETE FROM samples WHERE gateway = ?", [(self._site + id,) for id in dead])
            database.executemany(
                "INSERT INTO samples VALUES (?,?,?,?) ON CONFLICT (gateway, name, label) DO UPDATE SET "
                "value = value + excluded.value",
                [
                    (owner, *key, value)
                    for owner, samples in ((_ALL, added), (self._site + gateway, gauges))
                    for key, value in samples.items()
                ],
            )

    def read(self) -> Samples:
        """All gateways' counts, and the sums of the gauges of those that run on this machine."""
        owners = [_ALL, *(self._site + id for id in self._gateways() if self._places.is_alive(id))]
        marks = ",".join("?" * len(owners))
        statement = f"SELECT name, label, total(value) FROM samples WHERE gateway IN ({marks}) GROUP BY name, label"
        return {(name, label): value for name, label, value in self.query(statement, *owners)}

    def _gateways(self) -> list[str]:
        owners = (owner for (owner,) in self.query("SELECT DISTINCT gateway FROM samples"))
        return [owner.removeprefix(self._site) for owner in owners if owner.startswith(self._site)]
