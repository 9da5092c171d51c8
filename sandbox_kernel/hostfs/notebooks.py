"""The user's choice of kernel for each notebook. A guest can write the notebook, so that is kept outside it."""

import math
import os
import time
from collections.abc import Sequence

from .birth import birth_time
from .marks import Marks, Visit
from .store import Store

_ONE_SAVE = 2
"""Seconds between an editor's writing a file and its renaming it into place."""


class Notebooks:
    """Paths are absolute, with no link but perhaps at their end."""

    def __init__(self, store: Store, default: str) -> None:
        self._store, self._marks, self._default = store, Marks(store), default

    def required(self, file: str) -> str | None:
        """The sandboxed kernel that this notebook opens on, or None if it may name its own."""
        visits = [visit for found in self._marks.visits_around(file).values() for visit in found]
        if not visits or not os.path.isfile(file):
            return None
        born = birth_time(None, file)
        for kernel, sandboxed, recorded in self._rows(file):
            if sandboxed:
                return str(kernel)
            # Unless a guest may have put another file in its place.
            if born is None or born <= recorded or not any(visit.covers(born) for visit in visits):
                return None
        return self._default if _may_have_written(visits, os.stat(file), born) else None

    def has_run_sandboxed(self, file: str) -> bool:
        return any(sandboxed for _, sandboxed, _ in self._rows(file))

    def record(self, file: str, kernel: str, sandboxed: bool) -> None:
        with self._store.changing() as database:
            row = os.fsencode(file), kernel, sandboxed, time.time()
            database.execute("INSERT OR REPLACE INTO notebooks VALUES (?,?,?,?)", row)

    def forget(self, path: str) -> None:
        """A file, or all in a folder."""
        if found := self._below(path):
            with self._store.changing() as database:
                database.executemany("DELETE FROM notebooks WHERE path = ?", zip(found))

    def move(self, old: str, new: str) -> None:
        self.forget(new)
        if found := self._below(old):
            moves = [(os.fsencode(new) + path.removeprefix(os.fsencode(old)), path) for path in found]
            with self._store.changing() as database:
                database.executemany("UPDATE notebooks SET path = ? WHERE path = ?", moves)

    def _rows(self, file: str) -> list[tuple[str, int, float]]:
        return self._store.query("SELECT kernel, sandboxed, recorded FROM notebooks WHERE path = ?", os.fsencode(file))

    def _below(self, path: str) -> list[bytes]:
        key = os.fsencode(path)
        statement = "SELECT path FROM notebooks WHERE path = ? OR (path > ? AND path < ?)"
        return [found for (found,) in self._store.query(statement, key, key + b"/", key + b"0")]


def _may_have_written(visits: Sequence[Visit], found: os.stat_result, born: float | None) -> bool:
    """A guest can set the time of writing, so that counts only if no rename or chmod has come since."""
    earliest = found.st_mtime if 0 <= found.st_ctime - found.st_mtime < _ONE_SAVE else born or -math.inf
    return any(visit.covers(found.st_ctime) or earliest <= visit.ended <= found.st_ctime for visit in visits)
