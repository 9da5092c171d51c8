"""The user's choice of kernel for each notebook. A guest can write the notebook, so that is kept outside it."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence

from ..errors import SandboxError
from ..hostfs.file_info import birth_time
from ..hostfs.write_history import WriteWindow
from ..policy.folders import within
from .store import Store
from .write_history import GuestWriteHistory

_ONE_SAVE = 2
"""Seconds between an editor's writing a file and its renaming it into place."""
_RETRY_SECONDS = 5

_Choice = tuple[str, int, float]
"""The kernel, whether it is sandboxed, and when that was recorded."""

log = logging.getLogger(__name__)


class NotebookRecords:
    """Paths are absolute, with no link but perhaps at their end.

    No change raises an error. While the store cannot be written, changes are held in memory, and count all the same.
    Reading raises SandboxError if the store cannot be read.
    """

    def __init__(self, store: Store, marks: GuestWriteHistory, default: str) -> None:
        self._store = store
        self._marks = marks
        self._default = default
        self._lock = threading.RLock()
        self._unwritten: dict[bytes, _Choice | None] = {}
        """By path. None stands for a record that is to be removed."""
        self._unjudged: dict[str, tuple[os.stat_result, float | None]] = {}
        """The times of notebooks that were opened while the store could not be read, from before any save."""
        self._next_try = 0.0

    def required(self, file: str) -> str | None:
        """The sandboxed kernel that this notebook opens on, or None if it may name its own."""
        if self._unwritten and time.monotonic() >= self._next_try:
            self.flush()
        visits = [visit for found in self._marks.windows_around(file).values() for visit in found]
        if not visits or not os.path.isfile(file):
            return None
        found = os.stat(file)
        born = birth_time(None, file)
        try:
            choice = self._choice(file)
        except SandboxError:
            self._unjudged.setdefault(file, (found, born))
            raise
        if (earlier := self._unjudged.pop(file, None)) and not choice and _may_have_written(visits, *earlier):
            self.record(file, self._default, sandboxed=True)
            return self._default
        if choice:
            kernel, sandboxed, recorded = choice
            if sandboxed:
                return kernel
            # Unless a guest may have put another file in its place.
            if born is None or born <= recorded or not any(visit.covers(born) for visit in visits):
                return None
        return self._default if _may_have_written(visits, found, born) else None

    def has_run_sandboxed(self, file: str) -> bool:
        return bool((choice := self._choice(file)) and choice[1])

    def record(self, file: str, kernel: str, sandboxed: bool) -> None:
        self._change({os.fsencode(file): (kernel, sandboxed, time.time())})

    def forget(self, path: str) -> None:
        """A file, or all in a folder."""
        self._change(dict.fromkeys(self._below(path)))

    def move(self, old: str, new: str) -> None:
        found = self._below(old)
        moved = {os.fsencode(new) + path.removeprefix(os.fsencode(old)): choice for path, choice in found.items()}
        self._change({**dict.fromkeys([*self._below(new), *found]), **moved})

    def flush(self) -> None:
        """Write the changes that are held in memory, if the store can be written now."""
        with self._lock:
            if not self._unwritten:
                return
            try:
                with self._store.transaction() as database:
                    database.executemany("DELETE FROM notebooks WHERE path = ?", zip(self._unwritten))
                    rows = [(path, *choice) for path, choice in self._unwritten.items() if choice]
                    database.executemany("INSERT INTO notebooks VALUES (?,?,?,?)", rows)
            except SandboxError as error:
                log.warning("The choice of kernel for %d notebooks is not yet stored. %s", len(self._unwritten), error)
                self._next_try = time.monotonic() + _RETRY_SECONDS
            else:
                self._unwritten.clear()

    def _change(self, choices: Mapping[bytes, _Choice | None]) -> None:
        with self._lock:
            self._unwritten.update(choices)
            self.flush()

    def _choice(self, file: str) -> _Choice | None:
        key = os.fsencode(file)
        with self._lock:
            if key in self._unwritten:
                return self._unwritten[key]
        rows = self._store.query("SELECT kernel, sandboxed, recorded FROM notebooks WHERE path = ?", key)
        return rows[0] if rows else None

    def _below(self, path: str) -> dict[bytes, _Choice]:
        """Return the choices for a file, or for all in a folder, as far as they can be read."""
        key = os.fsencode(path)
        statement = "SELECT path, kernel, sandboxed, recorded FROM notebooks WHERE path = ? OR (path > ? AND path < ?)"
        found: dict[bytes, _Choice | None] = {}
        with contextlib.suppress(SandboxError):
            found = {row[0]: row[1:] for row in self._store.query(statement, key, key + b"/", key + b"0")}
        with self._lock:
            found |= {file: choice for file, choice in self._unwritten.items() if within(os.fsdecode(file), path)}
        return {file: choice for file, choice in found.items() if choice}


def _may_have_written(visits: Sequence[WriteWindow], found: os.stat_result, born: float | None) -> bool:
    """A guest can set the time of writing, so that counts only if no rename or chmod has come since."""
    earliest = found.st_mtime if 0 <= found.st_ctime - found.st_mtime < _ONE_SAVE else born or -math.inf
    return any(visit.covers(found.st_ctime) or earliest <= visit.ended <= found.st_ctime for visit in visits)
