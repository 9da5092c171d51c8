"""Telling what belongs to the pool of the current world from what belongs to a sandbox, or has leaked.

A warm box has a row in the store under the name `warm box ID`. The row is written before anything else is made for the
box, is renamed when a sandbox claims the box, and is removed last. It counts only while its gateway is alive.
"""

import contextlib
import os
import re
import sqlite3

from sandbox_kernel.api.paths import RuntimePaths


def ids():
    """Return the ids of the boxes that a living gateway's pool is starting, keeping or discarding."""
    if "JUPYTER_SANDBOX_RUNTIME_DIR" not in os.environ:  # no world is entered
        return set()
    paths = RuntimePaths.locate()
    try:
        with contextlib.closing(sqlite3.connect(f"{paths.state.as_uri()}/store.sqlite?mode=ro", uri=True)) as store:
            rows = store.execute("SELECT id, gateway FROM sandboxes WHERE name = 'warm box ' || id").fetchall()
    except sqlite3.DatabaseError:  # there is no store yet, or the test has damaged it
        return set()
    return {id for id, gateway in rows if paths.is_alive(gateway)}


def excluded_from(list_all, name_of=str):
    """Call `list_all`, and return those of its items whose name does not have the id of a warm box in it."""
    warm = ids()
    found = list(list_all())
    warm |= ids()  # one may have begun, or have gone, during the listing
    return [item for item in found if warm.isdisjoint(re.split(r"\W", name_of(item)))]
