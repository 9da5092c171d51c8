"""What the shared gateway stores: the leases on volumes, usage, access requests and the audit log."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path

import msgspec

from ..aio import to_thread_uncancellable
from ..api.shared_gateway import MAX_VOLUMES, AccessRequestRecord, AuditEntry, UserUsage
from ..engines import BoxContext, EngineRegistry
from ..errors import SandboxError
from ..policy.regions import Region
from ..store.database import Database

log = logging.getLogger(__name__)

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
    """The record of one sandbox's volumes. They outlast its boxes and the service's restarts."""

    id: str
    """Chosen by the service, so that no name from a user reaches an engine."""
    user: str
    key: str
    """The user's own name for the sandbox."""
    profile: str
    volumes: set[str]
    used: float
    """When a box last used the volumes."""


def day_of(time: float) -> date:
    return datetime.fromtimestamp(time, UTC).date()


class ServiceDatabase:
    """The service's SQLite database. Its methods block."""

    def __init__(self, state: Path) -> None:
        self._database = Database(state / "service.sqlite", _MIGRATIONS, is_log=True)
        with self._database.transaction() as database:
            row = database.execute("SELECT id FROM service").fetchone()
            if not row:
                row = (secrets.token_hex(4),)
                database.execute("INSERT INTO service VALUES (?)", row)
        self.id: str = row[0]
        """The gateway id with which engines label this service's boxes and volumes. It survives restarts."""

    def leases(self) -> list[Lease]:
        rows = self._database.query("SELECT id, user, key, profile, volumes, used FROM leases")
        return [Lease(id, user, key, profile, set(names.split()), used) for id, user, key, profile, names, used in rows]

    def save_lease(self, lease: Lease) -> None:
        row = lease.id, lease.user, lease.key, lease.profile, " ".join(sorted(lease.volumes)), lease.used
        with self._database.transaction() as database:
            database.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?, ?, ?)", row)

    def delete_lease(self, lease: Lease) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM leases WHERE id = ?", (lease.id,))

    def add(
        self, now: float, usages: Iterable[UserUsage], entries: Iterable[AuditEntry], in_use: Iterable[str]
    ) -> None:
        """In one transaction, add usage and audit entries, and mark the leases in `in_use` as used now."""
        increments = ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
        with self._database.transaction() as database:
            database.executemany(
                f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (user, day) DO UPDATE SET {increments}",
                [(usage.user, str(day_of(now)), *msgspec.structs.astuple(usage)[1:]) for usage in usages],
            )
            database.executemany(
                "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [msgspec.structs.astuple(entry)[1:] for entry in entries],
            )
            database.executemany("UPDATE leases SET used = ? WHERE id = ?", [(now, id) for id in in_use])

    def usage(self, since: date, user: str | None = None) -> list[UserUsage]:
        """Return each user's total usage from a day on, or only that of one user."""
        sums = ", ".join(f"sum({name})" for name in _AMOUNTS)
        user_filter = "" if user is None else "AND user = ?"
        parameters = [str(since)] if user is None else [str(since), user]
        statement = f"SELECT user, {sums} FROM usage WHERE day >= ? {user_filter} GROUP BY user ORDER BY user"
        return [UserUsage(*row) for row in self._database.query(statement, *parameters)]

    def audit(self, since: float, user: str | None, after: int) -> list[AuditEntry]:
        """Return one page of the audit log, starting after the entry numbered `after`."""
        statement = "SELECT * FROM audit WHERE number > ? AND time >= ? AND user IS coalesce(?, user)"
        rows = self._database.query(f"{statement} ORDER BY number LIMIT {PAGE}", after, since, user)
        return [AuditEntry(**dict(zip(AuditEntry.__struct_fields__, row, strict=True))) for row in rows]

    def trim_audit(self, before: float) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM audit WHERE time < ?", (before,))

    def access_requests(self) -> Sequence[AccessRequestRecord]:
        return [AccessRequestRecord(*row) for row in self._database.query("SELECT * FROM appeals ORDER BY time")]

    def save_access_request(self, record: AccessRequestRecord) -> None:
        with self._database.transaction() as database:
            database.execute("REPLACE INTO appeals VALUES (?, ?, ?, ?, ?, ?)", msgspec.structs.astuple(record))


class Leases:
    """All leases. One is found only by its user's name and key, so no user can reach another's volumes."""

    def __init__(
        self, database: ServiceDatabase, engines: EngineRegistry, folder: Path, region_of: Callable[[str], Region]
    ) -> None:
        self._engines = engines
        self._database = database
        self._folder = folder
        self._region_of = region_of
        # No user could return while the service was down, so each lease's idle time starts again.
        self._leases = {(lease.user, lease.key): replace(lease, used=time.time()) for lease in database.leases()}
        self._env = {name: os.environ[name] for name in engines.env_names if name in os.environ}

    def find(self, user: str, key: str) -> Lease | None:
        return self._leases.get((user, key))

    def idle(self, in_use: Collection[str], user: str | None = None) -> list[Lease]:
        """Return the leases whose ids are not in `in_use`, the longest unused first."""
        found = (lease for lease in self._leases.values() if lease.id not in in_use and user in (None, lease.user))
        return sorted(found, key=lambda lease: lease.used)

    def take(self, user: str, key: str, profile: str, volumes: Iterable[str]) -> Lease:
        """Find or create a lease, and add these volumes to it. Call `save` before any volume is created."""
        lease = self.find(user, key) or Lease(secrets.token_hex(6), user, key, profile, set(), 0)
        if len(all_volumes := lease.volumes.union(volumes)) > MAX_VOLUMES:
            message = f"A sandbox may have {MAX_VOLUMES} volumes at the shared gateway."
            raise SandboxError("too_many", message, "Shut it down and start another, in a folder with fewer projects.")
        lease.volumes = all_volumes
        lease.profile = profile
        lease.used = time.time()
        self._leases[user, key] = lease
        return lease

    async def save(self, lease: Lease) -> None:
        await to_thread_uncancellable(self._database.save_lease, lease)

    def box_context(self, lease: Lease, box: str = "") -> BoxContext:
        region = self._region_of(lease.profile)
        return BoxContext(self._database.id, f"{lease.id}-{box}", self._folder, self._env, region, lease.id)

    async def discard(self, lease: Lease, volumes: Collection[str]) -> None:
        """Remove some of a lease's volumes."""
        await to_thread_uncancellable(
            self._engines.discard_volumes, self.box_context(lease), lease.volumes.intersection(volumes)
        )
        lease.volumes = lease.volumes.difference(volumes)
        await self.save(lease)

    async def release(self, lease: Lease) -> bool:
        """Remove a lease and its volumes, and return True if that worked. Its key is free at once.

        If the volumes cannot be removed now, the lease stays as a long overdue one, and is tried again.
        """
        if self._leases.get((lease.user, lease.key)) is not lease:
            return False
        del self._leases[lease.user, lease.key]
        lease.key = f"ended {lease.id}"
        lease.used = 0
        is_gone = False
        try:
            is_gone = await to_thread_uncancellable(self._release, lease)
        finally:
            if not is_gone:
                self._leases[lease.user, lease.key] = lease
        return is_gone

    def _release(self, lease: Lease) -> bool:
        self._database.save_lease(lease)
        self._engines.release_volumes(self.box_context(lease), ())
        # An engine keeps a note, named after the sandbox, of whatever it could not remove.
        is_gone = not any(self._folder.glob(f"*{lease.id}*"))
        log.debug("Released lease %s; its volumes %s", lease.id, "are gone" if is_gone else "remain")
        if is_gone:
            self._database.delete_lease(lease)
        return is_gone
