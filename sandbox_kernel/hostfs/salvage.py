"""Copying the rows that can still be read out of a damaged SQLite file."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
