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
from pathlib import Path

from ..api.messages import Check
from ..api.places import Places
from ..errors import SandboxError
from .catalog_repair import adopt_unlisted
from .database import Database, DatabaseDamaged, explain, migrate
from .database_file import DatabaseFile, format_of, journal_of
from .history import History
from .key_records import KeyRecords
from .metrics import Metrics
from .net_log import NetLog
from .own_links import OwnLinks
from .relocation import KnownFolders
from .salvage import salvage, tables_of
from .snapshots.catalog import Catalog
from .store import Store
from .store_repair import suspect_lost_visits

_PATIENCE = 5
"""Seconds to wait for a lock."""


def databases(places: Places) -> list[Database]:
    """Return every database of the state folder, whether or not its file exists."""
    return [
        Store(places),
        Catalog(places.state),
        OwnLinks(places.state),
        KeyRecords(places.state),
        KnownFolders(places),
        History(places),
        NetLog(places),
        Metrics(places),
    ]


def back_up_all(places: Places) -> None:
    """Bring each backup up to date. A database that cannot be used is reported by whatever next needs it."""
    for database in databases(places):
        with contextlib.suppress(SandboxError), contextlib.closing(database):
            database.back_up()


def check_all(places: Places) -> tuple[list[Check], bool]:
    """Return a failed check for each database that cannot be used, and whether all but the logs can be."""
    troubles = {database: error for database in databases(places) if (error := _trouble_with(database))}
    checks = [Check(name="store", ok=False, message=error.message, hint=error.hint) for error in troubles.values()]
    return checks, not any(database.backup_path for database in troubles)


def repair_all(places: Places) -> list[str]:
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
    database.wait_at_most(_PATIENCE)
    try:
        database.verify()
        if database.path.exists():
            with database.changing() as connection:  # a write that changes nothing, to find a full or read-only disk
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


def _repair(places: Places, database: Database) -> str:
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
