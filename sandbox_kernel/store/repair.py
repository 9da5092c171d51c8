"""Check and repair the databases of a state folder, for `doctor`.

A repair builds a new file from the backup and from the rows that can still be read. That file replaces the damaged
one, which is kept in `damaged/`. Running processes notice the new file when they next use it.
"""

import contextlib
import os
import platform
import secrets
import shutil
import sqlite3
import stat
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..api.lifecycle import DoctorCheck
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from ..policy.regions import HOST_IMAGE
from .database import Database, DatabaseDamaged, DatabaseFile, explain, format_of, journal_of, migrate
from .history import History, NetLog
from .metrics import Metrics
from .relocation import KnownFolders
from .saved_policy import KeyRecords
from .snapshots.blobs import Blobs
from .snapshots.catalog import Catalog, SnapshotMetadata
from .snapshots.manifest import size_of
from .store import Store, TrustedSymlinks
from .write_history import ANY_FOLDER

_LOCK_TIMEOUT = 5
_RECOVERED = "recovered-"
"""The start of the name that a volume or snapshot gets if its own name is lost."""
_SINGLE_STEPS = 5000
"""After a damaged page, this many row ids are tried one by one. The steps then grow."""
_LAST_ROWID = (1 << 63) - 1


def _tables_of(database: sqlite3.Connection) -> list[str]:
    rows = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'")
    return [name for (name,) in rows]


def _open_leniently(path: Path) -> contextlib.closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    database.execute("PRAGMA writable_schema = ON")  # SQLite then opens a file that is shorter than its header says
    database.execute("PRAGMA cell_size_check = ON")
    return contextlib.closing(database)


def _has_tables(path: Path) -> bool:
    try:
        with _open_leniently(path) as database:
            return bool(_tables_of(database))
    except (sqlite3.Error, UnicodeError):
        return False


def _replace_first_page(path: Path, empty: bytes) -> None:
    page = bytearray(empty[: int.from_bytes(empty[16:18], "big")])
    page[28:32] = bytes(4)  # the number of pages, which SQLite then takes from the file's size
    with path.open("r+b") as file:
        file.write(page)


def _copy_table(source: sqlite3.Connection, target: sqlite3.Connection, table: str) -> bool:
    """Return whether all of the table was read. A row keeps its row id, since some tables are ordered by that."""
    columns = ", ".join(f'"{row[1]}"' for row in target.execute(f"PRAGMA table_info({table})"))
    placeholders = ",".join("?" * (columns.count(",") + 2))
    insert = f"INSERT OR IGNORE INTO {table} (rowid, {columns}) VALUES ({placeholders})"
    copied = 0
    is_whole = True
    for row in _readable_rows(source, f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1"):
        if row and target.execute(insert, row).rowcount:
            copied += 1
        else:
            is_whole = False
    try:
        return is_whole and source.execute(f"SELECT count(*) FROM {table} NOT INDEXED").fetchone() == (copied,)
    except (sqlite3.Error, UnicodeError):
        return False


def _readable_rows(source: sqlite3.Connection, next_row: str) -> Iterator[tuple[Any, ...] | None]:
    """Yield each row that can be read, and None for each try that fails."""
    after = 0
    failures = 0
    while after < _LAST_ROWID:
        try:
            row = source.execute(next_row, (after,)).fetchone()
            if row is None:
                return
        except (sqlite3.Error, UnicodeError):
            row = None
        if row and row[0] > after:
            after = row[0]
            failures = 0
            yield row
        else:
            failures += 1
            after += 1 if failures < _SINGLE_STEPS else max(1, after // 64)
            yield None


def databases(paths: RuntimePaths) -> list[Database]:
    """Return every database of the state folder, whether or not its file exists."""
    return [
        Store(paths),
        Catalog(paths.state),
        TrustedSymlinks(paths.state),
        KeyRecords(paths.state),
        KnownFolders(paths),
        History(paths),
        NetLog(paths),
        Metrics(paths),
    ]


def back_up_all(paths: RuntimePaths) -> None:
    """Bring each backup up to date. A database that cannot be used is reported by whatever next needs it."""
    for database in databases(paths):
        with contextlib.suppress(SandboxError), contextlib.closing(database):
            database.back_up()


def check_all(paths: RuntimePaths) -> tuple[list[DoctorCheck], bool]:
    """Return a failed check for each database that cannot be used, and True if those are only logs."""
    errors = {database: error for database in databases(paths) if (error := _check(database))}
    checks = [DoctorCheck(name="store", ok=False, message=error.message, hint=error.hint) for error in errors.values()]
    return checks, not any(database.backup_path for database in errors)


def repair_all(paths: RuntimePaths) -> list[str]:
    """Repair each database that is damaged or read-only. Return what was done, or why it could not be.

    One that is locked or too new is left alone.
    """
    done = []
    for database in databases(paths):
        try:
            if _make_writable(database.path):
                done.append(f"Made {database.path} writable again.")
            if isinstance(_check(database), DatabaseDamaged):
                done.append(_repair(paths, database))
        except (sqlite3.Error, OSError) as error:
            done.append(f"The repair failed. {explain(database.path, error)}")
        except SandboxError as error:
            done.append(str(error))
        finally:
            database.close()
    return done


def _check(database: Database) -> SandboxError | None:
    """Return the error that using a database gives, or None if it can be read and written."""
    database.set_lock_timeout(_LOCK_TIMEOUT)
    try:
        database.verify()
        if database.path.exists():
            with database.transaction() as connection:  # a write that changes nothing, to find a full or read-only disk
                connection.execute(f"PRAGMA user_version = {len(database.migrations)}")
    except SandboxError as error:
        return error
    finally:
        database.close()
    return None


def _make_writable(path: Path) -> bool:
    """Let the owner read and write the file, its journal and its folder. Return whether that changed anything."""
    is_changed = False
    for each, needed in ((path.parent, 0o700), (path, 0o600), (journal_of(path), 0o600)):
        if os.path.exists(each) and (mode := stat.S_IMODE(each.stat().st_mode)) & needed != needed:
            each.chmod(mode | needed)
            is_changed = True
    return is_changed


def _repair(paths: RuntimePaths, database: Database) -> str:
    path = database.path
    with tempfile.TemporaryDirectory(prefix="repair-", dir=path.parent) as folder:
        repaired = Path(folder, "repaired")
        with contextlib.closing(sqlite3.connect(repaired)) as target:
            has_backup = _start_from_backup(database, target)
            migrate(target, database.migrations)
            lost = _add_readable_rows(path, Path(folder, "damaged"), target, repaired.read_bytes())
            if has_backup:
                lost = set()
            if isinstance(database, Store):
                consequences = _assume_lost_windows(paths, target, lost)
            elif isinstance(database, Catalog):
                consequences = _adopt_unlisted(paths, target, lost)
            else:
                consequences = []
            target.commit()
        kept = _keep_damaged(path)
        repaired.replace(path)
    database.back_up(replace=True)
    if has_backup:
        sentences = [f"Repaired {path} from its backup."]
    elif lost:
        sentences = [f"Repaired {path}. Rows of these tables may be lost: {', '.join(sorted(lost))}."]
    else:
        sentences = [f"Repaired {path}, with all its rows."]
    sentences += consequences
    if kept:
        sentences.append(f"The damaged file is kept as {kept}.")
    return " ".join(sentences)


def _start_from_backup(database: Database, target: sqlite3.Connection) -> bool:
    """Copy the backup into `target`, and return True, if there is one that is sound and of a known format."""
    if database.backup_path is None:
        return False
    backup = DatabaseFile(database.backup_path, _LOCK_TIMEOUT)
    try:
        backup.verify()
    except (sqlite3.Error, OSError):
        return False
    with backup.reader() as reader:
        if format_of(reader) > len(database.migrations):
            raise sqlite3.NotSupportedError("a newer sandbox-kernel wrote it, so run that one's `doctor --fix`")
        if not format_of(reader):
            return False
        reader.backup(target)
    return True


def _add_readable_rows(path: Path, copy: Path, target: sqlite3.Connection, empty: bytes) -> set[str]:
    """Salvage rows from a copy of the damaged file, which stays as it was. Return the tables that are incomplete.

    Only the rows that `target` lacks are added. `empty` is the content of a database with the same tables and no rows.
    If the copy's first page is lost, that of `empty` stands in for it, since the tables begin on the same pages.
    """
    if not path.exists():
        return set(_tables_of(target))
    shutil.copyfile(path, copy)
    if journal_of(path).exists():
        shutil.copyfile(journal_of(path), journal_of(copy))
    if not _has_tables(copy):
        _replace_first_page(copy, empty)
    with _open_leniently(copy) as source:
        return {table for table in _tables_of(target) if not _copy_table(source, target, table)}


def _keep_damaged(path: Path) -> Path | None:
    """Copy the file to `damaged/`. Its journal is moved there, since SQLite would apply it to the new file."""
    if not path.exists():
        journal_of(path).unlink(missing_ok=True)
        return None
    folder = path.parent / "damaged"
    folder.mkdir(0o700, exist_ok=True)
    kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder), path.name)
    shutil.copyfile(path, kept)
    with contextlib.suppress(FileNotFoundError):
        journal_of(path).rename(journal_of(kept))
    return kept


def _running_sandboxes(paths: RuntimePaths) -> dict[str, str]:
    """Return the gateway of each sandbox that may be running, by its id. No database is read."""
    return {
        folder.name: folder.parent.name.removeprefix("g-")
        for folder in paths.runtime.glob("g-*/*")
        if (paths.state / "layers" / folder.name).is_dir()
    }


def _assume_lost_windows(paths: RuntimePaths, store: sqlite3.Connection, lost: Collection[str]) -> list[str]:
    """Make up for the rows that the `lost` tables of a repaired store may lack. Return sentences for the user.

    Every folder then counts as writable by a guest until now, and for as long as the running sandboxes last.
    """
    now = time.time()
    running = _running_sandboxes(paths)
    store.executemany(
        "INSERT OR IGNORE INTO sandboxes VALUES (?,?,?,?,?,?)",
        [(id, f"sandbox-{id}", str(os.getuid()), gateway, paths.site, now) for id, gateway in running.items()],
    )
    orphaned = "sandbox NOT IN (SELECT id FROM sandboxes)"  # nothing else would ever close those write windows
    if "sandboxes" in lost:
        store.execute(f"UPDATE visits SET ended = ?, sandbox = NULL WHERE {orphaned}", (now,))
    if {"visits", "protected", "notebooks"}.isdisjoint(lost):
        return []
    folders = [ANY_FOLDER]
    # The history names the workspaces of the last months. Settings and keys are still not read from those.
    with contextlib.suppress(SandboxError), contextlib.closing(History(paths)) as history:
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


def _adopt_unlisted(paths: RuntimePaths, catalog: sqlite3.Connection, lost: Collection[str]) -> list[str]:
    """Give a repaired catalog a record of each volume and snapshot on the disk, so that none is deleted as unused.

    `lost` are the tables that may lack rows. Return sentences for the user.
    """
    sentences = []
    if count := _adopt_volumes(paths.state / "volumes", catalog):
        sentences.append(f"Volumes and kept packages that lost their names: {count}.")
        sentences.append(f"`jupyter sandbox volume list` shows them as {_RECOVERED}ID.")
    count = _adopt_manifests(Blobs(paths.state / "snapshots"), catalog)
    if "uses" in lost:  # a snapshot with no name is deleted unless a use holds it
        count += catalog.execute("UPDATE snapshots SET name = ? || id WHERE name IS NULL", (_RECOVERED,)).rowcount
        _hold_everything(catalog, _running_sandboxes(paths))
    if count:
        sentences.append(f"Snapshots that lost their names: {count}.")
        sentences.append(f"`jupyter sandbox snapshot list` shows them as {_RECOVERED}ID.")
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
        (f"{_RECOVERED}{folder.name}", str(os.getuid()), folder.name, folder.stat().st_mtime)
        for folder in top.glob("*")
        if folder.name not in listed and folder.is_dir()
    ]
    return catalog.executemany("INSERT INTO volumes (name, owner, place, created) VALUES (?,?,?,?)", rows).rowcount


def _adopt_manifests(blobs: Blobs, catalog: sqlite3.Connection) -> int:
    """Make a snapshot of each manifest that no snapshot names. Its machine is unknown, so this one is assumed."""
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
        (id, f"{_RECOVERED}{id}", str(os.getuid()), b"", about.size, msgspec.json.encode(about).decode()),
    )
