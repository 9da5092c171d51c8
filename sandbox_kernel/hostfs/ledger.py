"""Reading what sandboxes have used, on every gateway. All of it blocks."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..api.insight import Amounts, SandboxUsage
from ..policy.quotas import Quota, Standing
from .event_log import SHARED_WITH
from .history import History
from .scan import disk_use

_FIELDS = ("id", "name", "agent", "created", "ended", "cpu_seconds", "memory_hours", "sent", "received", "storage")


def sandboxes(history: History, owner: str, agent: str | None, reference: str | None) -> list[SandboxUsage]:
    """Those that have ended, and then those that have not. An agent has its own, and live ones that are shared."""
    rows = history.query(
        "SELECT id, name, agent, created, ended, cpu, memory_hours, sent, received, storage FROM sandboxes "
        "WHERE ran AND owner = ? AND (? IS NULL OR ? IN (id, name, kernel)) "
        f"AND (? IS NULL OR agent = ? OR (ended IS NULL AND {SHARED_WITH})) ORDER BY ended IS NULL, created",
        *(owner, reference, reference, agent, agent, agent),
    )
    return [SandboxUsage(**dict(zip(_FIELDS, row, strict=True))) for row in rows]


def total(found: list[SandboxUsage]) -> Amounts:
    return Amounts(
        cpu_seconds=round(math.fsum(usage.cpu_seconds for usage in found), 3),
        memory_hours=round(math.fsum(usage.memory_hours for usage in found), 9),
        sent=sum(usage.sent for usage in found),
        received=sum(usage.received for usage in found),
        storage=sum(usage.storage for usage in found if usage.ended is None),
    )


def standings(history: History, owner: str, quotas: Iterable[Quota], kept: int) -> list[Standing]:
    """`kept` is from `kept_bytes`."""
    found = []
    for quota in quotas:
        if days := quota.days(time.time()):
            statement = f"SELECT total({quota.name}) FROM days WHERE owner = ? AND day >= ?"
            rows = history.query(statement, owner, days[0].isoformat())
        else:
            rows = [(kept,), *history.query("SELECT storage FROM sandboxes WHERE owner = ? AND ended IS NULL", owner)]
        found.append(Standing(quota, sum(used for (used,) in rows), days[1] if days else None))
    return found


def kept_bytes(history: History, workspaces: Path) -> int:
    """In the workspaces that outlast their sandboxes, less what a live one has added, which is its own storage."""
    live = dict(history.query("SELECT folder, min(created) FROM sandboxes WHERE ended IS NULL GROUP BY folder"))
    with contextlib.suppress(FileNotFoundError):
        folders = [str(folder) for folder in workspaces.iterdir()]
        return sum(disk_use(folder, (), live.get(os.fsencode(folder), math.inf))[1] for folder in folders)
    return 0
