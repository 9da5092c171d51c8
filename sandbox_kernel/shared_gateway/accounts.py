"""What the service holds for one user, and the use that is yet to be written."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from ..api.shared_gateway import AccessRequestRecord, AuditEntry, UserUsage
from ..egress.ca import CertificateAuthority
from ..egress.gate import TrafficCount
from ..egress.vault import new_placeholder
from ..errors import SandboxError
from ..policy import rules
from ..policy.quotas import Quota, QuotaStatus
from ..text import printable
from .database import ServiceDatabase

MAX_ENTRIES_PER_HOUR = 2000
"""Of the audit, for each user and event. Past that, connections are counted together."""
OTHERS = "(others)"


@dataclass
class RateLimit:
    """A limit of rate."""

    what: str
    per_minute: int
    _spent: float = 0.0
    _at: float = 0.0

    def take(self) -> None:
        now = time.monotonic()
        self._spent, self._at = max(0.0, self._spent - (now - self._at) * self.per_minute / 60), now
        if self._spent + 1 > self.per_minute:
            message = f"The shared gateway takes {self.per_minute:,} {self.what} a minute from each user."
            raise SandboxError("too_many", message, "Wait a moment, and try again.")
        self._spent += 1


@dataclass
class AuditCounter(TrafficCount):
    detail: str = ""
    count: int = 0
    time: float = field(default_factory=time.time)

    def add(self, detail: str) -> None:
        """One more. Only the last one's detail is kept."""
        self.count, self.detail = self.count + 1, printable(detail, 300)


class UserAccount:
    def __init__(self, name: str) -> None:
        self.name = name
        self.calls, self.starts = RateLimit("calls", 3000), RateLimit("starts", 120)
        self.appeals: dict[str, AccessRequestRecord] = {}
        self.total = UserUsage(name, 0, 0.0, 0.0, 0, 0)
        """Since the service started, less the traffic."""
        self.carried = TrafficCount()
        """All the user's gates count here, so that together they stop at the quota."""
        self.written = self.now()
        self._authority: CertificateAuthority | None = None
        self._placeholders: dict[str, str] = {}
        self._counts: dict[tuple[str, str, str], AuditCounter] = {}
        self._entries: list[AuditEntry] = []
        self._this_hour: tuple[float, Counter[str]] = 0, Counter()

    @property
    def authority(self) -> CertificateAuthority:
        self._authority = self._authority or CertificateAuthority()
        return self._authority

    @property
    def granted(self) -> list[rules.RuleEntry]:
        return [rules.parse_entry(rule) for rule, appeal in self.appeals.items() if appeal.state == "granted"]

    def placeholders(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._placeholders.setdefault(name, new_placeholder()) for name in names}

    def now(self) -> UserUsage:
        return msgspec.structs.replace(self.total, sent=self.carried.sent, received=self.carried.received)

    def note(self, event: str, sandbox: str = "", subject: str = "", detail: str = "") -> None:
        entry = AuditEntry(time=time.time(), user=self.name, sandbox=sandbox, event=event)
        entry.subject, entry.detail = printable(subject, 300), printable(detail, 300)
        self._entries.append(entry)

    def count(self, event: str, sandbox: str, subject: str) -> AuditCounter:
        """For what may happen often. Each becomes one entry of the audit when it is next written."""
        if (event, sandbox, subject) not in self._counts:
            if self._this_hour[0] != (hour := time.time() // 3600):
                self._this_hour = hour, Counter()
            self._this_hour[1][event] += 1
            if self._this_hour[1][event] > MAX_ENTRIES_PER_HOUR:
                sandbox, subject = "", OTHERS
        return self._counts.setdefault((event, sandbox, subject), AuditCounter())

    def take_entries(self, older_than: float) -> list[AuditEntry]:
        due = {key: count for key, count in self._counts.items() if count.time <= older_than}
        found, self._entries = self._entries, []
        for (event, sandbox, subject), count in due.items():
            del self._counts[event, sandbox, subject]
            amounts = {**vars(count), "secrets": " ".join(sorted(count.secrets))}
            found.append(AuditEntry(user=self.name, sandbox=sandbox, event=event, subject=subject, **amounts))
        return found

    def put_back(self, entries: Sequence[AuditEntry]) -> None:
        self._entries[:0] = entries


def read_quota_statuses(records: ServiceDatabase, user: str, quotas: Sequence[Quota]) -> list[QuotaStatus]:
    """Blocks. As last written."""
    found = []
    for quota in quotas:
        days = quota.days(time.time())
        assert days
        use = next(iter(records.usage(days[0], user)), UserUsage(user, 0, 0, 0, 0, 0))
        used = {"cpu": use.cpu_seconds, "memory_hours": use.memory_hours, "egress": use.sent + use.received}
        found.append(QuotaStatus(quota, used[quota.name], days[1]))
    return found


def renewal_hint(standing: QuotaStatus) -> str:
    return f"It is renewed on {standing.renews} (UTC), and an administrator can raise it."
