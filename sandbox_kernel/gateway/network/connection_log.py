"""Counting a sandbox's connections by cell, and writing that to the log."""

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
from ...store.net_log import NetLog
from ..relay import Execution

MAX_ENTRIES = 5000
MAX_PER_CELL = 1000
"""Both are for each decision, so that a flood of refusals cannot hide where data went."""
OTHERS = "(others)"

_Key = tuple[Execution | None, str, int | None, Decision]


@dataclass
class LogRow(TrafficCount):
    number: int = 0
    reason: str = ""
    count: int = 0
    first: float = field(default_factory=time.time)
    last: float = 0.0


class ConnectionLog:
    """Past its limits new hosts are counted together. Nothing earlier is dropped, so a guest cannot push it out."""

    def __init__(self, log: NetLog, names: tuple[str, str, str | None]) -> None:
        """`names` are the sandbox's id, its name and its kernel's id."""
        self.folder = ""
        self.has_news = asyncio.Event()
        """Set whenever there is something to write."""
        self._log, self._names = log, names
        self._lines: dict[_Key, LogRow] = {}
        self._per_cell: Counter[tuple[Execution | None, Decision]] = Counter()
        self._in_all: Counter[Decision] = Counter()
        self._unwritten: set[_Key] = set()
        self._writing = asyncio.Lock()

    def line(self, cell: Execution | None, host: str, port: int | None, decision: Decision) -> LogRow:
        key: _Key = cell, host, port, decision
        if key not in self._lines:
            if self._in_all[decision] >= MAX_ENTRIES:
                key = None, OTHERS, None, decision
            elif self._per_cell[cell, decision] >= MAX_PER_CELL:
                key = cell, OTHERS, None, decision
            else:
                self._per_cell[cell, decision] += 1
                self._in_all[decision] += 1
            self._lines.setdefault(key, LogRow(number=len(self._lines)))
        self._unwritten.add(key)
        self.has_news.set()
        line = self._lines[key]
        line.last = time.time()
        return line

    async def flush(self) -> None:
        async with self._writing:
            keys, self._unwritten = sorted(self._unwritten, key=lambda key: self._lines[key].number), set()
            entries = {self._lines[key].number: self._entry(key) for key in keys}
            try:
                if entries:
                    await to_thread_uncancellable(self._log.write, self._names, self.folder, entries)
            except BaseException:
                self._unwritten.update(keys)
                self.has_news.set()
                raise

    def _entry(self, key: _Key) -> LogEntry:
        (cell, host, port, decision), line = key, self._lines[key]
        return LogEntry(
            sandbox=self._names[1],
            cell=cell.number if cell else None,
            cell_id=cell.cell_id if cell else None,
            host=host,
            port=port,
            decision=decision,
            reason=line.reason,
            count=line.count,
            sent=line.sent,
            received=line.received,
            secrets=sorted(line.secrets),
            first=round(line.first, 3),
            last=round(line.last, 3),
        )


def suggest_rules(entries: Sequence[LogEntry]) -> Suggestion:
    """What was refused is listed but left off: the code chose those names."""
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
