"""Reading events. Jupyter's server does it too, so that it needs no gateway. All of it blocks."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..api.telemetry import Events, SandboxEvent, SandboxUsage, UsageAmounts
from ..hostfs.disk_use import disk_use
from ..policy.quotas import Quota, QuotaStatus
from .history import NO_SANDBOX, History

_SHARED_WITH = "EXISTS (SELECT 1 FROM json_each(shared) WHERE value IN ('*', ?))"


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


def read_events(history: History, selection: EventFilter, limit: int, after: int | None = None) -> Events:
    """Return the latest `limit` events, or the first ones after the cursor `after`. The oldest comes first."""
    last_id = next((id or 0 for (id,) in history.query("SELECT max(id) FROM events")), 0)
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
    rows = history.query(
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


def exit_details(history: History, owner: str, agent: str | None, reference: str) -> dict[str, str] | None:
    """Return the details of the `deleted` event of the last sandbox with this name or id, if the caller may see it."""
    if id := latest_id(history, owner, reference):
        for event in read_events(history, EventFilter(owner, agent, sandbox=id, kinds=["deleted"]), limit=1).events:
            return event.details
    return None


def latest_id(history: History, owner: str, reference: str) -> str | None:
    """Return the id of the last sandbox that had this name, id or kernel id."""
    statement = "SELECT id FROM sandboxes WHERE owner = ? AND ? IN (id, name, kernel) ORDER BY created DESC LIMIT 1"
    return next((id for (id,) in history.query(statement, owner, reference)), None)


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


def sandbox_usage(history: History, owner: str, agent: str | None, reference: str | None) -> list[SandboxUsage]:
    """Return the usage of each sandbox, ended ones first. An agent gets its own, and live ones shared with it."""
    rows = history.query(
        "SELECT id, name, agent, created, ended, cpu, memory_hours, sent, received, storage FROM sandboxes "
        "WHERE ran AND owner = ? AND (? IS NULL OR ? IN (id, name, kernel)) "
        f"AND (? IS NULL OR agent = ? OR (ended IS NULL AND {_SHARED_WITH})) ORDER BY ended IS NULL, created",
        *(owner, reference, reference, agent, agent, agent),
    )
    return [SandboxUsage(**dict(zip(_USAGE_FIELDS, row, strict=True))) for row in rows]


def total_usage(usages: list[SandboxUsage]) -> UsageAmounts:
    """Add up the usage of sandboxes. Storage counts only for those that have not ended."""
    return UsageAmounts(
        cpu_seconds=round(math.fsum(usage.cpu_seconds for usage in usages), 3),
        memory_hours=round(math.fsum(usage.memory_hours for usage in usages), 9),
        sent=sum(usage.sent for usage in usages),
        received=sum(usage.received for usage in usages),
        storage=sum(usage.storage for usage in usages if usage.ended is None),
    )


def quota_statuses(history: History, owner: str, quotas: Iterable[Quota], kept: int) -> list[QuotaStatus]:
    """Return how much of each quota an owner has used. `kept` is the result of `kept_bytes`."""
    statuses = []
    for quota in quotas:
        if days := quota.days(time.time()):
            statement = f"SELECT total({quota.name}) FROM days WHERE owner = ? AND day >= ?"
            rows = history.query(statement, owner, days[0].isoformat())
        else:
            rows = [(kept,), *history.query("SELECT storage FROM sandboxes WHERE owner = ? AND ended IS NULL", owner)]
        statuses.append(QuotaStatus(quota, sum(used for (used,) in rows), days[1] if days else None))
    return statuses


def kept_bytes(history: History, workspaces: Path) -> int:
    """Return the size of the workspaces that outlast their sandboxes.

    What a live sandbox has added is left out, because it counts as that sandbox's storage.
    """
    live = dict(history.query("SELECT folder, min(created) FROM sandboxes WHERE ended IS NULL GROUP BY folder"))
    with contextlib.suppress(FileNotFoundError):
        folders = [str(folder) for folder in workspaces.iterdir()]
        return sum(disk_use(folder, (), live.get(os.fsencode(folder), math.inf))[1] for folder in folders)
    return 0
