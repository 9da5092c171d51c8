"""Giving a repaired catalog a record of every volume and snapshot on the disk, so that none is deleted as unused."""

import contextlib
import os
import platform
import secrets
import sqlite3
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..policy.regions import HOST_IMAGE
from .history import History
from .snapshots.blobs import Blobs
from .snapshots.catalog import SnapshotMetadata
from .snapshots.manifest import size_of
from .write_history import ANY_FOLDER


def running_sandboxes(places: RuntimePaths) -> dict[str, str]:
    """Return the gateway of each sandbox that may be running, by its id. No database is read."""
    return {
        folder.name: folder.parent.name.removeprefix("g-")
        for folder in places.runtime.glob("g-*/*")
        if (places.state / "layers" / folder.name).is_dir()
    }


def suspect_lost_visits(places: RuntimePaths, store: sqlite3.Connection, lost: Collection[str]) -> list[str]:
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


_PREFIX = "recovered-"


def adopt_unlisted(places: RuntimePaths, catalog: sqlite3.Connection, lost: Collection[str]) -> list[str]:
    """Add the missing records. `lost` are the tables that may lack rows. Return sentences for the user."""
    sentences = []
    if count := _adopt_volumes(places.state / "volumes", catalog):
        sentences.append(f"Volumes and kept packages that lost their names: {count}.")
        sentences.append(f"`jupyter sandbox volume list` shows them as {_PREFIX}ID.")
    count = _adopt_manifests(Blobs(places.state / "snapshots"), catalog)
    if "uses" in lost:  # a snapshot with no name is deleted unless a use holds it
        count += catalog.execute("UPDATE snapshots SET name = ? || id WHERE name IS NULL", (_PREFIX,)).rowcount
        _hold_everything(catalog, running_sandboxes(places))
    if count:
        sentences.append(f"Snapshots that lost their names: {count}.")
        sentences.append(f"`jupyter sandbox snapshot list` shows them as {_PREFIX}ID.")
    return sentences


def _hold_everything(catalog: sqlite3.Connection, sandboxes: Collection[str]) -> None:
    """Count every volume and snapshot as in use until these sandboxes end, since any may be theirs."""
    things = "SELECT place AS thing FROM volumes UNION SELECT id FROM snapshots"
    catalog.executemany(
        f"INSERT OR IGNORE INTO uses SELECT thing, ?, ?, 'repair', 0 FROM ({things})", [(id, id) for id in sandboxes]
    )


def _adopt_volumes(top: Path, catalog: sqlite3.Connection) -> int:
    catalog.execute(
        "DELETE FROM loose WHERE place NOT IN (SELECT thing FROM uses) OR place IN (SELECT place FROM volumes)"
    )
    listed = {place for (place,) in catalog.execute("SELECT place FROM volumes UNION SELECT place FROM loose")}
    rows = [
        (f"{_PREFIX}{folder.name}", str(os.getuid()), folder.name, folder.stat().st_mtime)
        for folder in top.glob("*")
        if folder.name not in listed and folder.is_dir()
    ]
    return catalog.executemany("INSERT INTO volumes (name, owner, place, created) VALUES (?,?,?,?)", rows).rowcount


def _adopt_manifests(blobs: Blobs, catalog: sqlite3.Connection) -> int:
    """Make a snapshot of each manifest that none names. What it ran on is lost, so this machine is assumed."""
    listed = set()
    for id, text in catalog.execute("SELECT id, CAST(about AS BLOB) FROM snapshots").fetchall():
        try:
            about = msgspec.json.decode(text, type=SnapshotMetadata)
            listed |= {about.layer, about.workspace}
        except (msgspec.DecodeError, UnicodeError):
            catalog.execute("DELETE FROM snapshots WHERE id = ?", (id,))
    count = 0
    for path in blobs.manifests.glob("*"):
        if path.name not in listed:
            with contextlib.suppress(SandboxError, ValueError):  # a damaged manifest cannot be restored
                _add_snapshot(catalog, blobs, path)
                count += 1
    return count


def _add_snapshot(catalog: sqlite3.Connection, blobs: Blobs, path: Path) -> None:
    manifest = blobs.manifest(path.name)
    about = SnapshotMetadata(
        layer=path.name,
        created=path.stat().st_mtime,
        source="doctor",
        size=size_of(manifest),
        files=sum(entry.kind == "file" for entry in manifest.values()),
        image=HOST_IMAGE,
        base_image=HOST_IMAGE,
        python=platform.python_version(),
        machine=platform.machine(),
        locked=True,  # it may have been saved after `net lock`
    )
    id = secrets.token_hex(6)
    catalog.execute(
        "INSERT INTO snapshots (id, name, owner, folder, added, about) VALUES (?,?,?,?,?,?)",
        (id, f"{_PREFIX}{id}", str(os.getuid()), b"", about.size, msgspec.json.encode(about).decode()),
    )
