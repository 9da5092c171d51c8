"""The records of events, usage and network connections. Jupyter's server reads them too, so they need no gateway.

They are not part of store.sqlite, because Jupyter waits for that database each time that it opens a file.
"""

import contextlib
import json
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..api.network import LogEntry
from ..api.paths import RuntimePaths
from ..api.telemetry import Events, SandboxEvent, SandboxUsage, UsageAmounts
from ..hostfs.folders import disk_use
from ..policy.folders import path_and_parents
from ..policy.quotas import Quota, QuotaStatus
from .database import Database

MAX_PER_KIND = 2000
"""The most events of one kind that are kept for a sandbox, so that a flood of one kind hides no other."""
MAX_EVENTS = 100_000
MAX_SANDBOXES = 10_000
KEPT_SECONDS = 90 * 86400
NO_SANDBOX = ""
"""The sandbox id of an event that has no sandbox, such as a refused start."""
_GATEWAY_LOST = {
    "cause": "gateway lost",
    "message": "The sandbox was ended: its gateway crashed or was killed, or the machine was restarted. "
    "A folder of yours, a named sandbox's workspace and packages that were being kept are still there. "
    "The rest was deleted.",
    "hint": "Create another.",
}

_MIGRATIONS = (
    (
        """CREATE TABLE sandboxes (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, kernel TEXT, owner TEXT NOT NULL, agent TEXT,
            shared TEXT NOT NULL, folder BLOB NOT NULL, created REAL NOT NULL, ended REAL, ran INTEGER NOT NULL,
            cpu REAL NOT NULL, memory_hours REAL NOT NULL, sent INTEGER NOT NULL, received INTEGER NOT NULL,
            storage INTEGER NOT NULL)""",
        "CREATE INDEX sandboxes_by_end ON sandboxes (ended)",
        """CREATE TABLE days (
            owner TEXT NOT NULL, day TEXT NOT NULL, cpu REAL NOT NULL, memory_hours REAL NOT NULL,
            egress INTEGER NOT NULL, PRIMARY KEY (owner, day))""",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, sandbox TEXT NOT NULL, kind TEXT NOT NULL, owner TEXT NOT NULL,
            time REAL NOT NULL, actor TEXT, details TEXT NOT NULL)""",
        "CREATE INDEX events_by_sandbox ON events (sandbox, kind)",
    ),
)
_USAGE_FIELDS = (
    "id",
    "name",
    "agent",
    "created",
    "ended",
    "cpu_seconds",
    "memory_hours",
    "sent",
    "received",
    "storage",
)
_SHARED_WITH = "EXISTS (SELECT 1 FROM json_each(shared) WHERE value IN ('*', ?))"

MAX_NET_ENTRIES = 200_000

_NET_MIGRATIONS = (
    (
        """CREATE TABLE entries (
            sandbox TEXT NOT NULL, number INTEGER NOT NULL, name TEXT NOT NULL, kernel TEXT, folder BLOB NOT NULL,
            entry TEXT NOT NULL, UNIQUE (sandbox, number))""",
        "CREATE INDEX entries_by_folder ON entries (folder)",
    ),
)


@dataclass(frozen=True)
class SandboxRow:
    usage: SandboxUsage
    """The totals since the sandbox was created, so that writing a row twice does no harm."""
    kernel: str | None
    owner: str
    shared: list[str]
    folder: str
    ran: bool


class EventRow(NamedTuple):
    sandbox: str
    kind: str
    owner: str
    time: float
    actor: str | None
    details: str


@dataclass(frozen=True)
class EventFilter:
    """Which of an owner's events to read. A field that is not set matches everything."""

    owner: str
    agent: str | None = None
    """An agent sees its own sandboxes and refusals, all events of a live shared sandbox, and a shared one's end."""
    sandbox: str | None = None
    folder: str | None = None
    kinds: Sequence[str] = ()
    since: float | None = None


class History(Database):
    """The file history.sqlite: a row for each sandbox, each owner's usage by day, and the events."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "history.sqlite", _MIGRATIONS, is_log=True)

    def write(self, sandboxes: Sequence[SandboxRow], events: Sequence[EventRow]) -> None:
        """Add events, and add or update the rows of sandboxes."""
        with self.transaction() as database:
            for row in sandboxes:
                _write_sandbox(database, row)
            database.executemany("INSERT INTO events VALUES (NULL,?,?,?,?,?,?)", events)
            for sandbox, kind in {(event.sandbox, event.kind) for event in events}:
                _keep_latest(database, MAX_PER_KIND, "sandbox = ? AND kind = ?", sandbox, kind)

    def close_orphan(self, id: str) -> None:
        """Record the end of a sandbox whose gateway died. If two processes do so at once, it is recorded once."""
        if self.query("SELECT 1 FROM sandboxes WHERE id = ? AND ended IS NULL", id):
            with self.transaction() as database:
                database.execute(
                    "INSERT INTO events SELECT NULL, id, 'deleted', owner, ?, NULL, ? FROM sandboxes "
                    "WHERE id = ? AND ended IS NULL",
                    (time.time(), json.dumps(_GATEWAY_LOST), id),
                )
                database.execute("UPDATE sandboxes SET ended = ? WHERE id = ? AND ended IS NULL", (time.time(), id))

    def prune(self) -> None:
        """Delete old records. Beyond MAX_EVENTS, the sandboxes with the most events lose their oldest ones.

        The daily usage that quotas count is deleted only by age.
        """
        oldest = time.time() - KEPT_SECONDS
        with self.transaction() as database:
            old = database.execute(
                "SELECT id FROM sandboxes WHERE ended < ? UNION SELECT id FROM "
                "(SELECT id FROM sandboxes WHERE ended IS NOT NULL ORDER BY ended DESC LIMIT -1 OFFSET ?)",
                (oldest, MAX_SANDBOXES),
            ).fetchall()
            database.executemany("DELETE FROM events WHERE sandbox = ?", old)
            database.executemany("DELETE FROM sandboxes WHERE id = ?", old)
            database.execute("DELETE FROM days WHERE day < date(?, 'unixepoch')", (oldest,))
            counts = dict(database.execute("SELECT sandbox, count(*) FROM events GROUP BY sandbox"))
            share = _fair_share(list(counts.values()), MAX_EVENTS)
            for sandbox in (sandbox for sandbox, count in counts.items() if count > share):
                _keep_latest(database, share, "sandbox = ?", sandbox)

    def read_events(self, selection: EventFilter, limit: int, after: int | None = None) -> Events:
        """Return the latest `limit` events, or the first ones after the cursor `after`. The oldest comes first."""
        last_id = next((id or 0 for (id,) in self.query("SELECT max(id) FROM events")), 0)
        if after is not None and after >= last_id:  # a cursor beyond the end is from a file that has been moved away
            return Events([], last_id)
        conditions: list[tuple[object, ...]] = [
            ("e.owner = ? AND e.id > ? AND e.id <= ?", selection.owner, after or 0, last_id)
        ]
        if agent := selection.agent:
            is_shared = f"(ended IS NULL OR kind = 'deleted') AND {_SHARED_WITH}"
            conditions.append(
                (f"agent = ? OR (sandbox = ? AND actor = ?) OR ({is_shared})", agent, NO_SANDBOX, agent, agent)
            )
        if selection.sandbox:
            conditions.append(("sandbox = ?", selection.sandbox))
        if selection.folder:
            conditions.append(("folder = ?", os.fsencode(selection.folder)))
        if selection.kinds:
            conditions.append((f"kind IN ({','.join('?' * len(selection.kinds))})", *selection.kinds))
        if selection.since is not None:
            conditions.append(("time >= ?", selection.since))
        rows = self.query(
            "SELECT e.id, time, kind, s.id, name, kernel, actor, details FROM events e "
            f"LEFT JOIN sandboxes s ON s.id = sandbox WHERE {' AND '.join(f'({text})' for text, *_ in conditions)} "
            f"ORDER BY e.id {'DESC' if after is None else 'ASC'} LIMIT ?",
            *(value for _, *values in conditions for value in values),
            limit,
        )
        events = [
            SandboxEvent(
                id=id,
                time=time,
                kind=kind,
                sandbox=sandbox,
                name=name,
                kernel_id=kernel,
                by=by,
                details=json.loads(details),
            )
            for id, time, kind, sandbox, name, kernel, by, details in sorted(rows)
        ]
        if after is not None and len(events) == limit:
            return Events(events, events[-1].id if events else after)
        return Events(events, last_id)

    def exit_details(self, owner: str, agent: str | None, reference: str) -> dict[str, str] | None:
        """Return the details of the `deleted` event of the last sandbox with this name or id, if `agent` may see it."""
        if id := self.latest_id(owner, reference):
            for event in self.read_events(EventFilter(owner, agent, sandbox=id, kinds=["deleted"]), limit=1).events:
                return event.details
        return None

    def latest_id(self, owner: str, reference: str) -> str | None:
        """Return the id of the last sandbox that had this name, id or kernel id."""
        statement = "SELECT id FROM sandboxes WHERE owner = ? AND ? IN (id, name, kernel) ORDER BY created DESC LIMIT 1"
        return next((id for (id,) in self.query(statement, owner, reference)), None)

    def sandbox_usage(self, owner: str, agent: str | None, reference: str | None) -> list[SandboxUsage]:
        """Return the usage of each sandbox, ended ones first. An agent gets its own, and live ones shared with it."""
        rows = self.query(
            "SELECT id, name, agent, created, ended, cpu, memory_hours, sent, received, storage FROM sandboxes "
            "WHERE ran AND owner = ? AND (? IS NULL OR ? IN (id, name, kernel)) "
            f"AND (? IS NULL OR agent = ? OR (ended IS NULL AND {_SHARED_WITH})) ORDER BY ended IS NULL, created",
            *(owner, reference, reference, agent, agent, agent),
        )
        return [SandboxUsage(**dict(zip(_USAGE_FIELDS, row, strict=True))) for row in rows]

    def quota_statuses(self, owner: str, quotas: Iterable[Quota], kept: int) -> list[QuotaStatus]:
        """Return how much of each quota an owner has used. `kept` is the result of `kept_bytes`."""
        statuses = []
        for quota in quotas:
            if days := quota.days(time.time()):
                statement = f"SELECT total({quota.name}) FROM days WHERE owner = ? AND day >= ?"
                rows = self.query(statement, owner, days[0].isoformat())
            else:
                rows = [(kept,), *self.query("SELECT storage FROM sandboxes WHERE owner = ? AND ended IS NULL", owner)]
            statuses.append(QuotaStatus(quota, sum(used for (used,) in rows), days[1] if days else None))
        return statuses

    def kept_bytes(self, workspaces: Path) -> int:
        """Return the size of the workspaces that outlast their sandboxes.

        What a live sandbox has added is left out, because it counts as that sandbox's storage.
        """
        live = dict(self.query("SELECT folder, min(created) FROM sandboxes WHERE ended IS NULL GROUP BY folder"))
        with contextlib.suppress(FileNotFoundError):
            folders = [str(folder) for folder in workspaces.iterdir()]
            return sum(disk_use(folder, (), live.get(os.fsencode(folder), math.inf))[1] for folder in folders)
        return 0


def _write_sandbox(database: sqlite3.Connection, row: SandboxRow) -> None:
    """Store a sandbox's totals, and add their growth to today's usage of its owner."""
    usage = row.usage
    statement = "SELECT cpu, memory_hours, sent + received FROM sandboxes WHERE id = ?"
    earlier = database.execute(statement, (usage.id,)).fetchone() or (0, 0, 0)
    now = usage.cpu_seconds, usage.memory_hours, usage.sent + usage.received
    database.execute(
        "INSERT INTO days VALUES (?, date(?, 'unixepoch'), ?,?,?) ON CONFLICT (owner, day) DO UPDATE SET "
        "cpu = cpu + excluded.cpu, memory_hours = memory_hours + excluded.memory_hours, "
        "egress = egress + excluded.egress",
        (row.owner, time.time(), *(max(0, new - old) for new, old in zip(now, earlier, strict=True))),
    )
    database.execute(
        "INSERT OR REPLACE INTO sandboxes VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
        (
            *(usage.id, usage.name, row.kernel, row.owner, usage.agent, json.dumps(row.shared)),
            *(os.fsencode(row.folder), usage.created, usage.ended, row.ran),
            *(usage.cpu_seconds, usage.memory_hours, usage.sent, usage.received, usage.storage),
        ),
    )


def _keep_latest(database: sqlite3.Connection, count: int, where: str, *values: str) -> None:
    newest_to_delete = f"SELECT id FROM events WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?"
    database.execute(f"DELETE FROM events WHERE {where} AND id <= ({newest_to_delete})", (*values, *values, count))


def _fair_share(counts: list[int], room: int) -> int:
    """Return the highest cap on each count at which their sum fits in `room`."""
    for index, count in enumerate(sorted(counts)):
        if count > (share := room // (len(counts) - index)):
            return share
        room -= count
    return max(counts, default=0)


def total_usage(usages: list[SandboxUsage]) -> UsageAmounts:
    """Add up the usage of sandboxes. Storage counts only for those that have not ended."""
    return UsageAmounts(
        cpu_seconds=round(math.fsum(usage.cpu_seconds for usage in usages), 3),
        memory_hours=round(math.fsum(usage.memory_hours for usage in usages), 9),
        sent=sum(usage.sent for usage in usages),
        received=sum(usage.received for usage in usages),
        storage=sum(usage.storage for usage in usages if usage.ended is None),
    )


class NetLog(Database):
    """The file network.sqlite, with the latest MAX_NET_ENTRIES connections. Queries return the oldest entry first."""

    def __init__(self, paths: RuntimePaths) -> None:
        super().__init__(paths.state / "network.sqlite", _NET_MIGRATIONS, is_log=True)

    def write(self, names: tuple[str, str, str | None], folder: str, entries: Mapping[int, LogEntry]) -> None:
        """Add a sandbox's entries by their numbers. An entry replaces the earlier one with the same number.

        `names` are the sandbox's id, its name and its kernel's id.
        """
        rows = [
            (number, *names, os.fsencode(folder), msgspec.json.encode(entry).decode())
            for number, entry in entries.items()
        ]
        with self.transaction() as database:
            database.executemany(
                "INSERT INTO entries (number, sandbox, name, kernel, folder, entry) VALUES (?,?,?,?,?,?) "
                "ON CONFLICT (sandbox, number) DO UPDATE SET entry = excluded.entry",
                rows,
            )
            database.execute(
                "DELETE FROM entries WHERE rowid <= (SELECT max(rowid) FROM entries) - ?", (MAX_NET_ENTRIES,)
            )

    def latest_id(self, reference: str) -> str | None:
        """Return the id of the last sandbox that had this name, id or kernel id."""
        statement = "SELECT sandbox FROM entries WHERE ? IN (sandbox, name, kernel) ORDER BY rowid DESC LIMIT 1"
        return next((id for (id,) in self.query(statement, reference)), None)

    def of_sandbox(self, id: str, limit: int) -> list[LogEntry]:
        """Return the latest entries of one sandbox."""
        return self._last("sandbox", id, limit)

    def of_folder(self, path: str, limit: int) -> list[LogEntry]:
        """Return the latest entries of the nearest workspace at or above `path` that has any."""
        found = (self._last("folder", os.fsencode(folder), limit) for folder in path_and_parents(path))
        return next(filter(None, found), [])

    def _last(self, column: str, value: object, limit: int) -> list[LogEntry]:
        rows = self.query(f"SELECT entry FROM entries WHERE {column} = ? ORDER BY rowid DESC LIMIT ?", value, limit)
        return [msgspec.json.decode(entry, type=LogEntry) for (entry,) in reversed(rows)]
