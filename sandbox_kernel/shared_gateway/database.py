"""What the shared gateway keeps: whose volumes are where, usage, requests and the audit. Its methods block."""

import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path

import msgspec

from .. import engines
from ..aio import to_thread_uncancellable
from ..api.shared_gateway import MAX_VOLUMES, AccessRequestRecord, AuditEntry, UserUsage
from ..engines import BoxContext
from ..errors import SandboxError
from ..policy.regions import Region
from ..store.database import Database

PAGE = 5000

_MIGRATIONS = (
    (
        "CREATE TABLE service (id TEXT NOT NULL)",
        "CREATE TABLE leases (id TEXT PRIMARY KEY, user TEXT NOT NULL, key TEXT NOT NULL, profile TEXT NOT NULL,"
        " volumes TEXT NOT NULL, used REAL NOT NULL, UNIQUE (user, key))",
        "CREATE TABLE usage (user TEXT, day TEXT, starts INTEGER, cpu_seconds REAL, memory_hours REAL,"
        " sent INTEGER, received INTEGER, PRIMARY KEY (user, day))",
        "CREATE TABLE appeals (user TEXT, rule TEXT, reason TEXT, state TEXT, time REAL, by TEXT,"
        " PRIMARY KEY (user, rule))",
        "CREATE TABLE audit (number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, user TEXT, sandbox TEXT, event TEXT,"
        " subject TEXT, detail TEXT, count INTEGER, sent INTEGER, received INTEGER, secrets TEXT)",
        "CREATE INDEX audit_by_time ON audit (time)",
    ),
)
_AMOUNTS = ("starts", "cpu_seconds", "memory_hours", "sent", "received")


@dataclass
class Lease:
    """One sandbox's volumes. They outlast its boxes, and the service's own restarts."""

    id: str
    """Ours, so that no name from a user reaches an engine."""
    user: str
    key: str
    profile: str
    volumes: set[str]
    used: float


def day_of(time: float) -> date:
    return datetime.fromtimestamp(time, UTC).date()


class ServiceDatabase:
    def __init__(self, state: Path) -> None:
        self._database = Database(state / "service.sqlite", _MIGRATIONS, is_log=True)
        with self._database.transaction() as database:
            if not (found := database.execute("SELECT id FROM service").fetchone()):
                database.execute("INSERT INTO service VALUES (?)", found := (secrets.token_hex(4),))
        self.id: str = found[0]
        """Its label on engines."""

    def leases(self) -> list[Lease]:
        rows = self._database.query("SELECT id, user, key, profile, volumes, used FROM leases")
        return [Lease(id, user, key, profile, set(names.split()), used) for id, user, key, profile, names, used in rows]

    def keep_lease(self, lease: Lease) -> None:
        row = lease.id, lease.user, lease.key, lease.profile, " ".join(sorted(lease.volumes)), lease.used
        with self._database.transaction() as database:
            database.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?, ?, ?)", row)

    def forget_lease(self, lease: Lease) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM leases WHERE id = ?", (lease.id,))

    def add(self, now: float, uses: Iterable[UserUsage], entries: Iterable[AuditEntry], in_use: Iterable[str]) -> None:
        """All or nothing."""
        more = ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
        with self._database.transaction() as database:
            database.executemany(
                f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (user, day) DO UPDATE SET {more}",
                [(use.user, str(day_of(now)), *msgspec.structs.astuple(use)[1:]) for use in uses],
            )
            database.executemany(
                "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [msgspec.structs.astuple(entry)[1:] for entry in entries],
            )
            database.executemany("UPDATE leases SET used = ? WHERE id = ?", [(now, id) for id in in_use])

    def usage(self, since: date, user: str | None = None) -> list[UserUsage]:
        sums = ", ".join(f"sum({name})" for name in _AMOUNTS)
        whose = "" if user is None else "AND user = ?"
        statement = f"SELECT user, {sums} FROM usage WHERE day >= ? {whose} GROUP BY user ORDER BY user"
        return [UserUsage(*row) for row in self._database.query(statement, str(since), *[user] * bool(whose))]

    def audit(self, since: float, user: str | None, after: int) -> list[AuditEntry]:
        statement = "SELECT * FROM audit WHERE number > ? AND time >= ? AND user IS coalesce(?, user)"
        rows = self._database.query(f"{statement} ORDER BY number LIMIT {PAGE}", after, since, user)
        return [AuditEntry(**dict(zip(AuditEntry.__struct_fields__, row, strict=True))) for row in rows]

    def trim_audit(self, before: float) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM audit WHERE time < ?", (before,))

    def appeals(self) -> Sequence[AccessRequestRecord]:
        return [AccessRequestRecord(*row) for row in self._database.query("SELECT * FROM appeals ORDER BY time")]

    def keep_appeal(self, appeal: AccessRequestRecord) -> None:
        with self._database.transaction() as database:
            database.execute("REPLACE INTO appeals VALUES (?, ?, ?, ?, ?, ?)", msgspec.structs.astuple(appeal))


class Leases:
    def __init__(self, records: ServiceDatabase, folder: Path, region_of: Callable[[str], Region]) -> None:
        self._records, self._folder, self._region_of = records, folder, region_of
        # Nobody could come back for them while the service was down, so their time begins again.
        self._all = {(lease.user, lease.key): replace(lease, used=time.time()) for lease in records.leases()}
        self._variables = {name: os.environ[name] for name in engines.VARIABLES if name in os.environ}

    def find(self, user: str, key: str) -> Lease | None:
        return self._all.get((user, key))

    def idle(self, in_use: Collection[str], user: str | None = None) -> list[Lease]:
        """The longest unused first."""
        found = (lease for lease in self._all.values() if lease.id not in in_use and user in (None, lease.user))
        return sorted(found, key=lambda lease: lease.used)

    def take(self, user: str, key: str, profile: str, volumes: Iterable[str]) -> Lease:
        """`keep` it before any volume is made."""
        lease = self.find(user, key) or Lease(secrets.token_hex(6), user, key, profile, set(), 0)
        if len(wanted := lease.volumes.union(volumes)) > MAX_VOLUMES:
            message = f"A sandbox may have {MAX_VOLUMES} volumes at the shared gateway."
            raise SandboxError("too_many", message, "Shut it down and start another, in a folder with fewer projects.")
        lease.volumes, lease.profile, lease.used = wanted, profile, time.time()
        self._all[user, key] = lease
        return lease

    async def keep(self, lease: Lease) -> None:
        await to_thread_uncancellable(self._records.keep_lease, lease)

    def site(self, lease: Lease, box: str = "") -> BoxContext:
        region = self._region_of(lease.profile)
        return BoxContext(self._records.id, f"{lease.id}-{box}", self._folder, self._variables, region, lease.id)

    async def discard(self, lease: Lease, volumes: Collection[str]) -> None:
        await to_thread_uncancellable(engines.discard, self.site(lease), lease.volumes.intersection(volumes))
        lease.volumes = lease.volumes.difference(volumes)
        await self.keep(lease)

    async def release(self, lease: Lease) -> bool:
        """Its key is free at once. If its volumes cannot be removed now, it stays as one that is long overdue."""
        if self._all.get((lease.user, lease.key)) is not lease:
            return False
        del self._all[lease.user, lease.key]
        lease.key, lease.used = f"ended {lease.id}", 0
        is_gone = False
        try:
            is_gone = await to_thread_uncancellable(self._release, lease)
        finally:
            if not is_gone:
                self._all[lease.user, lease.key] = lease
        return is_gone

    def _release(self, lease: Lease) -> bool:
        self._records.keep_lease(lease)
        engines.release(self.site(lease), ())
        # An engine keeps a note, named after the sandbox, of whatever it could not remove.
        if is_gone := not any(self._folder.glob(f"*{lease.id}*")):
            self._records.forget_lease(lease)
        return is_gone
