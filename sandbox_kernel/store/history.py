"""The record of events and of usage, and the queries on it. Jupyter's server reads it too, so it needs no gateway.

It is not part of store.sqlite, because Jupyter waits for that database each time that it opens a file.
"""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..api.paths import RuntimePaths
from ..api.telemetry import SandboxUsage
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
