"""Quotas: how much all of a user's sandboxes may use together."""

import calendar
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

from ..errors import SandboxError
from ..text import format_size
from . import values
from .values import parse_duration

Name = Literal["cpu", "memory_hours", "egress", "storage"]
_NAMES: tuple[Name, ...] = ("cpu", "memory_hours", "egress", "storage")
_DEFAULT_PERIOD = "month"


def _hours(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e12:
        raise ValueError("it must be a number above 0, without quotes: 1 is 1GiB in use for an hour")
    return float(value)


READERS: Mapping[str, Callable[[object], object]] = {
    "cpu": parse_duration,
    "memory_hours": _hours,
    "egress": values.size(least=1 << 10),
    "storage": values.size(least=1 << 20),
    "period": values.choice("day", "week", "month"),
}


@dataclass(frozen=True)
class Quota:
    name: Name
    limit: float
    period: str | None
    """None for storage, which is what is held now."""

    def days(self, now: float) -> tuple[date, date] | None:
        """The first day of this period and of the next, in UTC."""
        today = datetime.fromtimestamp(now, UTC).date()
        if self.period is None:
            return None
        gone, length = {
            "day": (0, 1),
            "week": (today.weekday(), 7),
            "month": (today.day - 1, calendar.monthrange(today.year, today.month)[1]),
        }[self.period]
        return today - timedelta(gone), today + timedelta(length - gone)


@dataclass(frozen=True)
class QuotaStatus:
    quota: Quota
    used: float
    renews: date | None

    @property
    def left(self) -> float:
        return max(0.0, self.quota.limit - self.used)

    @property
    def figures(self) -> str:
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
            "or what ended ones left under workspaces/ in the state folder."
        )
        return f"{remedy} To have more, raise `{self.quota.name}` under [quota] in each sandbox.toml that sets it."

    def refusal(self) -> SandboxError:
        return SandboxError("quota_exceeded", f"The sandbox cannot start: {self.cause}.", self.hint)

    def _amount(self, value: float) -> str:
        if self.quota.name == "cpu":
            return f"{value / 3600:.4g}h" if self.quota.limit >= 3600 else f"{value:.4g}s"
        return f"{value:.4g}" if self.quota.name == "memory_hours" else format_size(int(value))


def gather(tables: Iterable[Mapping[str, Any]]) -> tuple[Quota, ...]:
    """Each file's quotas hold over that file's own period, so no file can loosen another's."""
    least: dict[tuple[Name, str | None], float] = {}
    for table in tables:
        for name in (name for name in _NAMES if name in table):
            key = name, None if name == "storage" else table.get("period", _DEFAULT_PERIOD)
            least[key] = min(table[name], least.get(key, table[name]))
    return tuple(Quota(name, limit, period) for (name, period), limit in least.items())
