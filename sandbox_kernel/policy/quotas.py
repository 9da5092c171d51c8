"""Quotas: how much all of a user's sandboxes may use together."""

import calendar
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

from ..errors import SandboxError
from ..text import format_size
from .values import Key, Keys

Name = Literal["cpu", "memory_hours", "egress", "storage"]
_NAMES: tuple[Name, ...] = ("cpu", "memory_hours", "egress", "storage")
_DEFAULT_PERIOD = "month"


def _hours(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e12:
        raise ValueError("it must be a number above 0, without quotes: 1 is 1GiB in use for an hour")
    return float(value)


KEYS: Keys = {
    "cpu": Key.time("none", "The CPU time that all your sandboxes may use in one period."),
    "memory_hours": Key(
        _hours, "number", "none", "The memory that they may use in one period, where 1 is 1 GiB for an hour."
    ),
    "egress": Key.size(1 << 10, "none", "The network traffic that they may have in one period."),
    "storage": Key.size(1 << 20, "none", "The disk space that they may hold at any time."),
    "period": Key.choice(("day", "week", "month"), '`"month"`', "How often this file's quotas are renewed, in UTC."),
}


@dataclass(frozen=True)
class Quota:
    """One limit on what all of a user's sandboxes use together."""

    name: Name
    limit: float
    period: str | None
    """"day", "week" or "month". None for storage, which limits what is held at any time."""

    def days(self, now: float) -> tuple[date, date] | None:
        """Return the first day of the current period and of the next, in UTC. Return None if there is no period."""
        today = datetime.fromtimestamp(now, UTC).date()
        if self.period is None:
            return None
        elapsed, length = {
            "day": (0, 1),
            "week": (today.weekday(), 7),
            "month": (today.day - 1, calendar.monthrange(today.year, today.month)[1]),
        }[self.period]
        return today - timedelta(elapsed), today + timedelta(length - elapsed)


@dataclass(frozen=True)
class QuotaStatus:
    """How much of a quota has been used, and the words that explain it to the user."""

    quota: Quota
    used: float
    renews: date | None

    @property
    def left(self) -> float:
        return max(0.0, self.quota.limit - self.used)

    @property
    def figures(self) -> str:
        """The amount used and the limit, such as "2h of 10h for this month"."""
        period = f" for this {self.quota.period}" if self.quota.period else ""
        return f"{self._amount(self.used)} of {self._amount(self.quota.limit)}{period}"

    @property
    def cause(self) -> str:
        return f"the {self.quota.name} quota is used up ({self.figures})"

    @property
    def hint(self) -> str:
        remedy = (
            f"It is renewed on {self.renews} (UTC)."
            if self.renews
            else "Delete files, snapshots or volumes, or sandboxes with `jupyter sandbox destroy --wipe`, "
            "or the files that ended sandboxes left under workspaces/ in the state folder."
        )
        return f"{remedy} To have more, raise `{self.quota.name}` under [quota] in each sandbox.toml that sets it."

    def refusal(self) -> SandboxError:
        """Build the error for a sandbox that cannot start because this quota is used up."""
        return SandboxError("quota_exceeded", f"The sandbox cannot start: {self.cause}.", self.hint)

    def _amount(self, value: float) -> str:
        if self.quota.name == "cpu":
            return f"{value / 3600:.4g}h" if self.quota.limit >= 3600 else f"{value:.4g}s"
        return f"{value:.4g}" if self.quota.name == "memory_hours" else format_size(int(value))


def gather(tables: Iterable[Mapping[str, Any]]) -> tuple[Quota, ...]:
    """Collect the quotas of several files. Each keeps its own file's period, so no file can loosen another's."""
    least: dict[tuple[Name, str | None], float] = {}
    for table in tables:
        for name in (name for name in _NAMES if name in table):
            period = None if name == "storage" else table.get("period", _DEFAULT_PERIOD)
            least[name, period] = min(table[name], least.get((name, period), table[name]))
    return tuple(Quota(name, limit, period) for (name, period), limit in least.items())
