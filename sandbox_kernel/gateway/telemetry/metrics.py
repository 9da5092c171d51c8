"""The counts for Prometheus that this gateway has not yet written."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from ...api.telemetry import UsageAmounts


class MetricCounters:
    """Counters by name and label. A label is always a word from this source, and never a guest's or a user's text."""

    def __init__(self) -> None:
        self.unwritten: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.has_news = asyncio.Event()

    def add(self, name: str, label: object = "", amount: float = 1) -> None:
        if amount > 0:
            self.unwritten[name, str(label)] += amount
            self.has_news.set()

    def add_event(self, kind: str, details: Mapping[str, object]) -> None:
        """Count an event, even one that the recorder drops."""
        if kind == "permission-violated":
            self.add("denials", details.get("reason", "forbidden"))
        elif kind == "limit-exceeded":
            times = details.get("times")
            self.add("limits_exceeded", details["limit"], times if isinstance(times, int) else 1)

    def add_use(self, earlier: UsageAmounts, now: UsageAmounts) -> None:
        self.add("cpu_seconds", "", now.cpu_seconds - earlier.cpu_seconds)
        self.add("network_bytes", "sent", now.sent - earlier.sent)
        self.add("network_bytes", "received", now.received - earlier.received)
