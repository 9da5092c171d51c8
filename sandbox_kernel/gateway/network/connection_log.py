"""The connection log: a sandbox's connections, counted by cell, host and decision."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...aio import to_thread_uncancellable
from ...api.network import Decision, LogEntry, Suggestion
from ...egress.gate import TrafficCount
from ...policy.hosts import is_peer_link, parse_endpoint
from ...policy.network import GRANTABLE, entry_for
from ...store.history import NetLog
from ..relay import Execution

MAX_ENTRIES = 5000
MAX_PER_CELL = 1000
"""Both limits apply to each decision separately, so that a flood of refusals cannot hide where data went."""
OTHERS = "(others)"

_Key = tuple[Execution | None, str, int | None, Decision]


@dataclass
class LogRow(TrafficCount):
    """The counts for one cell, host, port and decision."""

    number: int = 0
    reason: str = ""
    count: int = 0
    first: float = field(default_factory=time.time)
    last: float = 0.0


class ConnectionLog:
    """Counts connections in memory, and writes the changed rows to the store.

    Past its limits, new hosts are counted together. No earlier row is dropped, so a guest cannot push one out.
    """

    def __init__(self, store: NetLog, names: tuple[str, str, str | None]) -> None:
        """`names` are the sandbox's id, its name and its kernel's id."""
        self.folder = ""
        self.changed = asyncio.Event()
        """Set whenever there is something to write."""
        self._store = store
        self._names = names
        self._rows: dict[_Key, LogRow] = {}
        self._per_cell: Counter[tuple[Execution | None, Decision]] = Counter()
        self._totals: Counter[Decision] = Counter()
        self._unwritten: set[_Key] = set()
        self._writing = asyncio.Lock()

    def row(self, cell: Execution | None, host: str, port: int | None, decision: Decision) -> LogRow:
        """Return the row to count a connection in, and mark it as changed."""
        key: _Key = cell, host, port, decision
        if key not in self._rows:
            if self._totals[decision] >= MAX_ENTRIES:
                key = None, OTHERS, None, decision
            elif self._per_cell[cell, decision] >= MAX_PER_CELL:
                key = cell, OTHERS, None, decision
            else:
                self._per_cell[cell, decision] += 1
                self._totals[decision] += 1
            self._rows.setdefault(key, LogRow(number=len(self._rows)))
        self._unwritten.add(key)
        self.changed.set()
        row = self._rows[key]
        row.last = time.time()
        return row

    async def flush(self) -> None:
        """Write the changed rows. If that fails, they are written by the next call."""
        async with self._writing:
            keys = sorted(self._unwritten, key=lambda key: self._rows[key].number)
            self._unwritten = set()
            entries = {self._rows[key].number: self._entry(key) for key in keys}
            try:
                if entries:
                    await to_thread_uncancellable(self._store.write, self._names, self.folder, entries)
            except BaseException:
                self._unwritten.update(keys)
                self.changed.set()
                raise

    def _entry(self, key: _Key) -> LogEntry:
        cell, host, port, decision = key
        row = self._rows[key]
        return LogEntry(
            sandbox=self._names[1],
            cell=cell.number if cell else None,
            cell_id=cell.cell_id if cell else None,
            host=host,
            port=port,
            decision=decision,
            reason=row.reason,
            count=row.count,
            sent=row.sent,
            received=row.received,
            secrets=sorted(row.secrets),
            first=round(row.first, 3),
            last=round(row.last, 3),
        )


def suggest_rules(entries: Sequence[LogEntry]) -> Suggestion:
    """Suggest a profile that allows what the log shows to have been used.

    Blocked hosts are listed but commented out, since the sandboxed code chose those names.
    """
    named = [entry for entry in entries if entry.host != OTHERS and not entry.host.startswith("-")]
    used = [entry for entry in named if entry.decision == "allowed" and entry.count and not is_peer_link(entry.host)]
    allowed = sorted({entry.reason if entry.reason.startswith("@") else _rule(entry) for entry in used})
    refused = (entry for entry in named if entry.decision == "blocked" and entry.reason in GRANTABLE)
    blocked = sorted(set(map(_rule, refused)) - set(allowed))
    lines = ["[profiles.suggested]", "allow_net = [", *(f"  {json.dumps(rule)}," for rule in allowed)]
    if blocked:
        lines += [
            "  # These were blocked. Take the # off the ones that you trust.",
            *(f"  # {json.dumps(rule)}," for rule in blocked),
        ]
    lines.append("]")
    for name in sorted({name for entry in named for name in entry.secrets if name.isidentifier()}):
        hosts = sorted({_rule(entry) for entry in named if name in entry.secrets})
        lines += ["", f"[profiles.suggested.secrets.{name}]", f'from_env = "{name}"', f"hosts = {json.dumps(hosts)}"]
    return Suggestion(allowed, blocked, "\n".join(lines))


def _rule(entry: LogEntry) -> str:
    return str(entry_for(parse_endpoint(entry.host, entry.port or 443)))
