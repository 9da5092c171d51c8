"""What the service holds in memory for each user: rate limits, grants, and usage and audit entries not yet stored."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from ..api.shared_gateway import AccessRequestRecord, AuditEntry, UserUsage
from ..egress.gate import TrafficCount
from ..egress.tls import CertificateAuthority
from ..egress.vault import new_placeholder
from ..errors import SandboxError
from ..policy import rules
from ..policy.quotas import Quota, QuotaStatus
from ..text import printable
from .database import ServiceDatabase

MAX_ENTRIES_PER_HOUR = 2000
"""The most audit entries for one user and one kind of event. Further events are counted under OTHERS."""
OTHERS = "(others)"


@dataclass
class RateLimit:
    """A leaky bucket for one kind of request from one user. `what` names that kind in the error."""

    what: str
    per_minute: int
    _level: float = 0.0
    _updated_at: float = 0.0

    def take(self) -> None:
        """Count one request, or raise SandboxError if it is over the limit."""
        now = time.monotonic()
        self._level = max(0.0, self._level - (now - self._updated_at) * self.per_minute / 60)
        self._updated_at = now
        if self._level + 1 > self.per_minute:
            message = f"The shared gateway takes {self.per_minute:,} {self.what} a minute from each user."
            raise SandboxError("too_many", message, "Wait a moment, and try again.")
        self._level += 1


@dataclass
class AuditCounter(TrafficCount):
    """Repeated events that become one audit entry."""

    detail: str = ""
    count: int = 0
    time: float = field(default_factory=time.time)

    def add(self, detail: str) -> None:
        """Count one more event. Only the last event's detail is kept."""
        self.count += 1
        self.detail = printable(detail, 300)


class UserAccount:
    """One user's state, shared by all the user's boxes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = RateLimit("calls", 3000)
        self.starts = RateLimit("starts", 120)
        self.access_requests: dict[str, AccessRequestRecord] = {}
        self.total = UserUsage(name, 0, 0.0, 0.0, 0, 0)
        """The usage since the service started, except for the traffic."""
        self.carried = TrafficCount()
        """The traffic. All the user's boxes add to this one count, so that together they stop at the quota."""
        self.stored_usage = self.current_usage()
        """The part of the usage that is already in the database."""
        self._authority: CertificateAuthority | None = None
        self._placeholders: dict[str, str] = {}
        self._counts: dict[tuple[str, str, str], AuditCounter] = {}
        self._entries: list[AuditEntry] = []
        self._hour = 0.0
        self._entries_this_hour: Counter[str] = Counter()

    @property
    def authority(self) -> CertificateAuthority:
        """The CA that signs certificates for this user's inspected connections. It is created on first use."""
        self._authority = self._authority or CertificateAuthority()
        return self._authority

    @property
    def granted_rules(self) -> list[rules.RuleEntry]:
        return [rules.parse_entry(rule) for rule, record in self.access_requests.items() if record.state == "granted"]

    def placeholders(self, names: Iterable[str]) -> dict[str, str]:
        """Return the values that the user sees in place of these secrets. They last as long as the service."""
        return {name: self._placeholders.setdefault(name, new_placeholder()) for name in names}

    def current_usage(self) -> UserUsage:
        return msgspec.structs.replace(self.total, sent=self.carried.sent, received=self.carried.received)

    def audit(self, event: str, sandbox: str = "", subject: str = "", detail: str = "") -> None:
        """Add an audit entry, to be stored at the next flush."""
        entry = AuditEntry(time=time.time(), user=self.name, sandbox=sandbox, event=event)
        entry.subject = printable(subject, 300)
        entry.detail = printable(detail, 300)
        self._entries.append(entry)

    def count(self, event: str, sandbox: str, subject: str) -> AuditCounter:
        """Return the counter for a frequent event. It becomes one audit entry when it is stored."""
        if (event, sandbox, subject) not in self._counts:
            hour = time.time() // 3600
            if hour != self._hour:
                self._hour = hour
                self._entries_this_hour.clear()
            self._entries_this_hour[event] += 1
            if self._entries_this_hour[event] > MAX_ENTRIES_PER_HOUR:
                sandbox = ""
                subject = OTHERS
        return self._counts.setdefault((event, sandbox, subject), AuditCounter())

    def take_audit_entries(self, older_than: float) -> list[AuditEntry]:
        """Remove and return the entries to store, including the counters that began before `older_than`."""
        due = {key: count for key, count in self._counts.items() if count.time <= older_than}
        results, self._entries = self._entries, []
        for (event, sandbox, subject), count in due.items():
            del self._counts[event, sandbox, subject]
            amounts = {**vars(count), "secrets": " ".join(sorted(count.secrets))}
            results.append(AuditEntry(user=self.name, sandbox=sandbox, event=event, subject=subject, **amounts))
        return results

    def restore_audit_entries(self, entries: Sequence[AuditEntry]) -> None:
        """Put back entries that could not be stored."""
        self._entries[:0] = entries


def read_quota_statuses(database: ServiceDatabase, user: str, quotas: Sequence[Quota]) -> list[QuotaStatus]:
    """Return how much of each quota a user has used, according to the database. This blocks."""
    results = []
    for quota in quotas:
        days = quota.days(time.time())
        assert days
        usage = next(iter(database.usage(days[0], user)), UserUsage(user, 0, 0, 0, 0, 0))
        used = {"cpu": usage.cpu_seconds, "memory_hours": usage.memory_hours, "egress": usage.sent + usage.received}
        results.append(QuotaStatus(quota, used[quota.name], days[1]))
    return results


def renewal_hint(status: QuotaStatus) -> str:
    return f"It is renewed on {status.renews} (UTC), and an administrator can raise it."
