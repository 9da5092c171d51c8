"""A kernel that starts before it is wanted, and is used only if it cannot be told from one that starts now."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

from ...wire import records
from .. import collector
from ..agent.warm_checks import added_by, entries, obstacle, path_files
from . import baseline

_ALWAYS_SOUGHT = ("sitecustomize", "usercustomize")
_LAYER = "/sandbox/"


class _Surroundings:
    """All that the imports so far have depended on."""

    def __init__(self) -> None:
        loaded = dict(sys.modules)
        self._names = {*_ALWAYS_SOUGHT, *collector.take_missing_modules(), *(name.partition(".")[0] for name in loaded)}
        files = (getattr(module, "__dict__", {}).get("__file__") for module in loaded.values())
        self._files = [file for file in files if isinstance(file, str)]
        self._files.append(records.CONDA_SCRIPTS)
        libraries = list(filter(_is_library, sys.path))
        listing = path_files(libraries)
        self._listed = list(added_by(listing))
        self._then: list[object] | None = self._seen_from(os.getcwd())
        # What changed while it was starting may have been read as it was before. The agent has dated this folder.
        if max(map(_changed, (*self._files, *listing, *libraries))) > os.stat(".").st_mtime_ns:
            self._then = None

    def are_same(self, folder: str) -> bool:
        return not obstacle(os.environ) and self._seen_from(folder) == self._then

    def _seen_from(self, folder: str) -> list[object]:
        return [
            *map(_stamp, self._files),
            *(self._state_of(entry or folder) for entry in _path(folder)),
            *map(os.path.exists, (*self._listed, *entries(os.environ, "LD_LIBRARY_PATH", "LD_PRELOAD"))),
            *(_stamp(f"{place}/matplotlibrc") for place in _matplotlib_folders(folder) if "matplotlib" in self._names),
        ]

    def _state_of(self, entry: str) -> object:
        """Describe an entry of `sys.path`, as far as it bears on what has been imported."""
        if not _is_library(entry):
            return self._offered_by(entry)
        if not entry.startswith(_LAYER):
            return _stamp(entry), list(map(_stamp, path_files([entry])))
        # A folder's kept layer takes the place of the one that the kernel started on, so its times say nothing.
        try:
            offered = {name for name in os.listdir(entry) if name.partition(".")[0] in self._names}
            return offered, {file: Path(file).read_bytes() for file in path_files([entry])}
        except OSError:
            return None

    def _offered_by(self, folder: str) -> set[str]:
        try:
            found = [name for name in os.listdir(folder) if name.partition(".")[0] in self._names]
        except OSError:
            return set()
        return {
            name
            for name in found
            if name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{folder}/{name}/__init__.py")
        }


_parked: list[_Surroundings] = []


def prepare(preload: list[str]) -> None:
    """Prints, as JSON, the memory that it takes and what could not be imported."""
    _leave_history()
    failures = {}
    with contextlib.redirect_stdout(io.StringIO()):
        for name in preload:
            try:
                importlib.import_module(name)
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
    _rehearse()
    _parked.append(_Surroundings())
    gc.freeze()
    with open("/proc/self/statm") as sizes:
        _, resident, shared = map(int, sizes.read().split()[:3])
    print(json.dumps({"memory": (resident - shared) * os.sysconf("SC_PAGE_SIZE"), "failures": failures}))


def check(folder: str) -> None:
    if not _parked[0].are_same(folder):
        raise RuntimeError("A kernel that started now would import something else.")


def adopt(folder: str, session: str | None) -> None:
    """Set right all that took note of the working directory or the notebook's name as the kernel started."""
    check(folder)
    os.chdir(folder)
    shell: Any = sys.modules["IPython"].get_ipython()
    shell.starting_dir = here = os.getcwd()
    sys.path[:] = _path(here)
    shell.history_manager.new_session()
    getattr(shell.history_manager, "outputs", {}).clear()  # what `park` printed would count as the first cell's
    visited = shell.history_manager.dir_hist
    visited[:] = [Path(here) if isinstance(visited[0], Path) else here]
    if process := sys.modules.get("multiprocessing.process"):
        process.ORIGINAL_DIR = here  # type: ignore[attr-defined]
    if session:
        os.environ["JPY_SESSION_NAME"] = session
        if "__session__" in type(shell.kernel).__init__.__code__.co_consts:  # an old ipykernel sets none
            shell.user_ns["__session__"] = session
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # it was missing, and may have come with the workspace
    importlib.invalidate_caches()
    importlib.reload(baseline)


def _leave_history() -> None:
    """Give back its session's number. A spare that is never used would stand between `%history ~1/` and its cells."""
    history = sys.modules["IPython"].get_ipython().history_manager
    with contextlib.suppress(Exception), history.db as database:
        database.execute("DELETE FROM sessions WHERE session = ?", (history.session_number,))
        database.execute("DELETE FROM sqlite_sequence WHERE name = 'sessions'")


def _rehearse() -> None:
    """What IPython would otherwise set up during the first cell."""
    shell: Any = sys.modules["IPython"].get_ipython()
    with contextlib.suppress(Exception):
        shell.display_formatter.format(shell.logger.log_active)


def _path(folder: str) -> list[str]:
    """As it would be had the kernel started there. An old ipykernel leaves its first folder on it."""
    return [folder if entry == records.WARM_KERNEL_FOLDER else entry for entry in sys.path]


def _matplotlib_folders(folder: str) -> tuple[str, ...]:
    return folder, os.path.expanduser("~/.config/matplotlib")


def _is_library(entry: str) -> bool:
    """Any change to one of these may change what is imported. Other folders change with every notebook saved."""
    return entry.endswith(("site-packages", "dist-packages")) or entry.startswith(f"{sys.base_prefix}/lib/")


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


def _changed(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
