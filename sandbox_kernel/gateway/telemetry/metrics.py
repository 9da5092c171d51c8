"""What this gateway has counted for Prometheus, and not yet written."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from ...api.telemetry import UsageAmounts


class MetricCounters:
    """A label's values are words of our own source, never a guest's or a user's."""

    def __init__(self) -> None:
        self.unwritten: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.has_news = asyncio.Event()

    def add(self, name: str, label: object = "", amount: float = 1) -> None:
        if amount > 0:
            self.unwritten[name, str(label)] += amount
            self.has_news.set()

    def add_event(self, kind: str, details: Mapping[str, object]) -> None:
        """Each counts, also one that the record drops."""
        if kind == "permission-violated":
            self.add("denials", details.get("reason", "forbidden"))
        elif kind == "limit-exceeded":
            self.add(
                "limits_exceeded", details["limit"], times if isinstance(times := details.get("times"), int) else 1
            )

    def add_use(self, earlier: UsageAmounts, now: UsageAmounts) -> None:
        self.add("cpu_seconds", "", now.cpu_seconds - earlier.cpu_seconds)
        self.add("network_bytes", "sent", now.sent - earlier.sent)
        self.add("network_bytes", "received", now.received - earlier.received)
