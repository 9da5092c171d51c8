"""Checking and repairing the databases of a state folder, for `doctor`.

A repair builds a new file from the backup and from the rows that can still be read, and then puts it in the place of
the damaged one, which is kept in `damaged/`. Running processes notice the new file at their next use of it.
"""

import contextlib
import os
import shutil
import sqlite3
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..api.lifecycle import DoctorCheck
from ..api.paths import RuntimePaths
from ..errors import SandboxError
from .database import Database, DatabaseDamaged, DatabaseFile, explain, format_of, journal_of, migrate
from .history import History
from .key_records import KeyRecords
from .lost_rows import adopt_unlisted, suspect_lost_visits
from .metrics import Metrics
from .net_log import NetLog
from .relocation import KnownFolders
from .snapshots.catalog import Catalog
from .store import Store, TrustedSymlinks

_SINGLE_STEPS = 5000
"""After a damaged page, this many row ids are tried one by one. The steps then grow."""
_LAST_ROWID = (1 << 63) - 1


def tables_of(database: sqlite3.Connection) -> list[str]:
    rows = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'")
    return [name for (name,) in rows]


def salvage(copy: Path, target: sqlite3.Connection, empty: bytes) -> set[str]:
    """Add the rows of `copy` that `target` lacks. Return the tables that could not be read whole.

    `copy` is changed. `empty` is the content of a database with the same tables and no rows. If the first page of
    `copy` is lost, that of `empty` stands in for it, since the tables begin on the same pages in both.
    """
    if not _has_tables(copy):
        _replace_first_page(copy, empty)
    with _open_leniently(copy) as source:
        return {table for table in tables_of(target) if not _copy_table(source, target, table)}


def _open_leniently(path: Path) -> contextlib.closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    database.execute("PRAGMA writable_schema = ON")  # SQLite then opens a file that is shorter than its header says
    database.execute("PRAGMA cell_size_check = ON")
    return contextlib.closing(database)


def _has_tables(path: Path) -> bool:
    try:
        with _open_leniently(path) as database:
            return bool(tables_of(database))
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
    places = ",".join("?" * (columns.count(",") + 2))
    copied = 0
    is_whole = True
    for row in _readable_rows(source, f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1"):
        if row and target.execute(f"INSERT OR IGNORE INTO {table} (rowid, {columns}) VALUES ({places})", row).rowcount:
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


_PATIENCE = 5
"""Seconds to wait for a lock."""


def databases(places: RuntimePaths) -> list[Database]:
    """Return every database of the state folder, whether or not its file exists."""
    return [
        Store(places),
        Catalog(places.state),
        TrustedSymlinks(places.state),
        KeyRecords(places.state),
        KnownFolders(places),
        History(places),
        NetLog(places),
        Metrics(places),
    ]


def back_up_all(places: RuntimePaths) -> None:
    """Bring each backup up to date. A database that cannot be used is reported by whatever next needs it."""
    for database in databases(places):
        with contextlib.suppress(SandboxError), contextlib.closing(database):
            database.back_up()


def check_all(places: RuntimePaths) -> tuple[list[DoctorCheck], bool]:
    """Return a failed check for each database that cannot be used, and whether all but the logs can be."""
    troubles = {database: error for database in databases(places) if (error := _trouble_with(database))}
    checks = [
        DoctorCheck(name="store", ok=False, message=error.message, hint=error.hint) for error in troubles.values()
    ]
    return checks, not any(database.backup_path for database in troubles)


def repair_all(places: RuntimePaths) -> list[str]:
    """Repair each database that is damaged or read-only. Return what was done, or why it could not be.

    One that is locked or too new is left alone.
    """
    done = []
    for database in databases(places):
        try:
            if _make_writable(database.path):
                done.append(f"Made {database.path} writable again.")
            if isinstance(_trouble_with(database), DatabaseDamaged):
                done.append(_repair(places, database))
        except (sqlite3.Error, OSError) as error:
            done.append(f"It could not be repaired. {explain(database.path, error)}")
        except SandboxError as error:
            done.append(str(error))
        finally:
            database.close()
    return done


def _trouble_with(database: Database) -> SandboxError | None:
    database.set_lock_timeout(_PATIENCE)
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
    for each, wanted in ((path.parent, 0o700), (path, 0o600), (journal_of(path), 0o600)):
        if os.path.exists(each) and (mode := stat.S_IMODE(each.stat().st_mode)) & wanted != wanted:
            each.chmod(mode | wanted)
            is_changed = True
    return is_changed


def _repair(places: RuntimePaths, database: Database) -> str:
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
                consequences = suspect_lost_visits(places, target, lost)
            elif isinstance(database, Catalog):
                consequences = adopt_unlisted(places, target, lost)
            else:
                consequences = []
            target.commit()
        kept = _keep_damaged(path)
        repaired.replace(path)
    database.back_up(anew=True)
    if has_backup:
        sentences = [f"Repaired {path} from its backup."]
    elif lost:
        sentences = [f"Repaired {path}. Rows of these tables may be lost: {', '.join(sorted(lost))}."]
    else:
        sentences = [f"Repaired {path}, with all its rows."]
    return " ".join([*sentences, *consequences, *([f"The damaged file is kept as {kept}."] if kept else [])])


def _start_from_backup(database: Database, target: sqlite3.Connection) -> bool:
    """Copy the backup into `target`, and return True, if there is one that is sound and of a known format."""
    if database.backup_path is None:
        return False
    backup = DatabaseFile(database.backup_path, _PATIENCE)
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
    """Work on a copy, so that the damaged file stays as it was. Return the tables that could not be read whole."""
    if not path.exists():
        return set(tables_of(target))
    shutil.copyfile(path, copy)
    if journal_of(path).exists():
        shutil.copyfile(journal_of(path), journal_of(copy))
    return salvage(copy, target, empty)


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
