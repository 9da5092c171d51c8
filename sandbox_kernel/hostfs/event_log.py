"""Reading events. Jupyter's server does it too, so that it needs no gateway. All of it blocks."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..api.insight import Events, SandboxEvent
from .history import NO_SANDBOX, History

SHARED_WITH = "EXISTS (SELECT 1 FROM json_each(shared) WHERE value IN ('*', ?))"


@dataclass(frozen=True)
class Selection:
    owner: str
    agent: str | None = None
    """It sees its own sandboxes and refusals, and one that was shared with it while that lasts, and its end."""
    sandbox: str | None = None
    folder: str | None = None
    kinds: Sequence[str] = ()
    since: float | None = None


def read(history: History, wanted: Selection, limit: int, after: int | None = None) -> Events:
    """The latest events, or else the first ones after a cursor."""
    top = next((id or 0 for (id,) in history.query("SELECT max(id) FROM events")), 0)
    if after is not None and after >= top:  # a cursor beyond the end is from a file that has been moved away
        return Events([], top)
    conditions: list[tuple[object, ...]] = [("e.owner = ? AND e.id > ? AND e.id <= ?", wanted.owner, after or 0, top)]
    if agent := wanted.agent:
        is_shared = f"(ended IS NULL OR kind = 'deleted') AND {SHARED_WITH}"
        conditions.append(
            (f"agent = ? OR (sandbox = ? AND actor = ?) OR ({is_shared})", agent, NO_SANDBOX, agent, agent)
        )
    if wanted.sandbox:
        conditions.append(("sandbox = ?", wanted.sandbox))
    if wanted.folder:
        conditions.append(("folder = ?", os.fsencode(wanted.folder)))
    if wanted.kinds:
        conditions.append((f"kind IN ({','.join('?' * len(wanted.kinds))})", *wanted.kinds))
    if wanted.since is not None:
        conditions.append(("time >= ?", wanted.since))
    rows = history.query(
        "SELECT e.id, time, kind, s.id, name, kernel, actor, details FROM events e "
        f"LEFT JOIN sandboxes s ON s.id = sandbox WHERE {' AND '.join(f'({text})' for text, *_ in conditions)} "
        f"ORDER BY e.id {'DESC' if after is None else 'ASC'} LIMIT ?",
        *(value for _, *values in conditions for value in values),
        limit,
    )
    events = [
        SandboxEvent(
            id=id, time=time, kind=kind, sandbox=box, name=name, kernel_id=kernel, by=by, details=json.loads(details)
        )
        for id, time, kind, box, name, kernel, by, details in sorted(rows)
    ]
    if after is not None and len(events) == limit:
        return Events(events, events[-1].id if events else after)
    return Events(events, top)


def end_of(history: History, owner: str, agent: str | None, reference: str) -> dict[str, str] | None:
    """Return the details of the `deleted` event of the last sandbox with this name or id, if the caller may see it."""
    if id := latest_called(history, owner, reference):
        for event in read(history, Selection(owner, agent, sandbox=id, kinds=["deleted"]), limit=1).events:
            return event.details
    return None


def latest_called(history: History, owner: str, reference: str) -> str | None:
    """The id of the last sandbox that went by this name or id."""
    statement = "SELECT id FROM sandboxes WHERE owner = ? AND ? IN (id, name, kernel) ORDER BY created DESC LIMIT 1"
    return next((id for (id,) in history.query(statement, owner, reference)), None)
