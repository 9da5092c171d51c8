"""The user's choice of kernel for each notebook. It is stored outside the notebook, which a guest can write."""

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

_SAVE_SECONDS = 2
"""The most time between an editor's write of a file and its rename into place."""
_RETRY_SECONDS = 5

_Choice = tuple[str, int, float]
"""The kernel's name, whether it is sandboxed, and when the choice was recorded."""

log = logging.getLogger(__name__)


class NotebookRecords:
    """The choices of kernel. Paths are absolute, and only their last name may be a symlink.

    A change never raises an error. While the store cannot be written, changes are held in memory and still apply.
    Reading raises SandboxError if the store cannot be read.
    """

    def __init__(self, store: Store, history: GuestWriteHistory, default: str) -> None:
        self._store = store
        self._history = history
        self._default = default
        self._lock = threading.RLock()
        self._unwritten: dict[bytes, _Choice | None] = {}
        """The changes that are not stored yet, by path. None means that the record is to be removed."""
        self._unchecked: dict[str, tuple[os.stat_result, float | None]] = {}
        """The times of notebooks that were opened while the store could not be read, from before any save."""
        self._next_try = 0.0

    def required(self, file: str) -> str | None:
        """Return the sandboxed kernel that a notebook must open on, or None if it may name its own kernel."""
        if self._unwritten and time.monotonic() >= self._next_try:
            self.flush()
        windows = [window for found in self._history.windows_around(file).values() for window in found]
        if not windows or not os.path.isfile(file):
            return None
        found = os.stat(file)
        born = birth_time(None, file)
        try:
            choice = self._choice(file)
        except SandboxError:
            self._unchecked.setdefault(file, (found, born))
            raise
        earlier = self._unchecked.pop(file, None)
        if earlier and not choice and _may_have_written(windows, *earlier):
            self.record(file, self._default, sandboxed=True)
            return self._default
        if choice:
            kernel, sandboxed, recorded = choice
            if sandboxed:
                return kernel
            # The user's choice holds, unless a guest may have put another file in the notebook's place since.
            if born is None or born <= recorded or not any(window.covers(born) for window in windows):
                return None
        return self._default if _may_have_written(windows, found, born) else None

    def has_run_sandboxed(self, file: str) -> bool:
        choice = self._choice(file)
        return bool(choice and choice[1])

    def record(self, file: str, kernel: str, sandboxed: bool) -> None:
        self._change({os.fsencode(file): (kernel, sandboxed, time.time())})

    def forget(self, path: str) -> None:
        """Forget the choice for a notebook, or for all notebooks in a folder."""
        self._change(dict.fromkeys(self._below(path)))

    def move(self, old: str, new: str) -> None:
        """Move the choices after a notebook or a folder was renamed. They replace any at the new path."""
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
        """Return the choices for a notebook, or for all notebooks in a folder, as far as they can be read."""
        key = os.fsencode(path)
        statement = "SELECT path, kernel, sandboxed, recorded FROM notebooks WHERE path = ? OR (path > ? AND path < ?)"
        found: dict[bytes, _Choice | None] = {}
        with contextlib.suppress(SandboxError):
            found = {row[0]: row[1:] for row in self._store.query(statement, key, key + b"/", key + b"0")}
        with self._lock:
            found |= {file: choice for file, choice in self._unwritten.items() if within(os.fsdecode(file), path)}
        return {file: choice for file, choice in found.items() if choice}


def _may_have_written(windows: Sequence[WriteWindow], found: os.stat_result, born: float | None) -> bool:
    """Return True if a guest may have written a file.

    A guest can set the modification time, so that time is trusted only if no rename or chmod has come after it.
    """
    earliest = found.st_mtime if 0 <= found.st_ctime - found.st_mtime < _SAVE_SECONDS else born or -math.inf
    return any(window.covers(found.st_ctime) or earliest <= window.ended <= found.st_ctime for window in windows)
