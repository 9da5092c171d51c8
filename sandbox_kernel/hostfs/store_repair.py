"""Making up for the rows that a repair of the store could not read, so that the guards are no weaker than before."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Collection

from ..api.places import Places
from ..errors import SandboxError
from .history import History
from .marks import ANY_FOLDER


def running_sandboxes(places: Places) -> dict[str, str]:
    """Return the gateway of each sandbox that may be running, by its id. No database is read."""
    return {
        folder.name: folder.parent.name.removeprefix("g-")
        for folder in places.runtime.glob("g-*/*")
        if (places.state / "layers" / folder.name).is_dir()
    }


def suspect_lost_visits(places: Places, store: sqlite3.Connection, lost: Collection[str]) -> list[str]:
    """Make up, in a repaired store, for the rows that the tables in `lost` may lack. Return sentences for the user.

    Any folder then counts as a guest's until now, and for as long as the sandboxes that are running last.
    """
    now = time.time()
    running = running_sandboxes(places)
    store.executemany(
        "INSERT OR IGNORE INTO sandboxes VALUES (?,?,?,?,?,?)",
        [(id, f"sandbox-{id}", str(os.getuid()), gateway, places.site, now) for id, gateway in running.items()],
    )
    orphaned = "sandbox NOT IN (SELECT id FROM sandboxes)"  # nothing else would ever end those visits
    if "sandboxes" in lost:
        store.execute(f"UPDATE visits SET ended = ?, sandbox = NULL WHERE {orphaned}", (now,))
    if {"visits", "protected", "notebooks"}.isdisjoint(lost):
        return []
    folders = [ANY_FOLDER]
    # The history names the workspaces of the last months. Settings and keys are still not read from those.
    with contextlib.suppress(SandboxError), contextlib.closing(History(places)) as history:
        folders += [folder for (folder,) in history.query("SELECT DISTINCT folder FROM sandboxes WHERE folder != x''")]
    store.executemany("INSERT INTO visits VALUES (?, '', NULL, 0, ?, 0)", [(folder, now) for folder in folders])
    store.executemany(
        "INSERT OR IGNORE INTO visits VALUES (?, '', ?, ?, NULL, 0)", [(ANY_FOLDER, id, now) for id in running]
    )
    return [
        "It is no longer known which folders sandboxes had. So Jupyter refuses the links that exist now, until you "
        "run `jupyter sandbox trust-link` on them, and opens existing notebooks on Sandboxed Python, until you "
        "change their kernel."
    ]
