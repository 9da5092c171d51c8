"""The guest's half of a warm kernel, which starts before any notebook needs it.

The gateway calls `prepare` once the kernel is up, and `adopt` when a notebook takes it. The rule: a warm kernel is
used only if no code could tell it from a kernel that starts at that moment, in that folder.
"""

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
from ..agent.warm_checks import early_start_obstacle, path_entries, pth_files, pth_folders
from . import baseline

_ALWAYS_IMPORTED = ("sitecustomize", "usercustomize")
_LAYER = "/sandbox/"


class _ImportState:
    """A fingerprint of the files and folders that this process's imports have depended on."""

    def __init__(self) -> None:
        modules = dict(sys.modules)
        imported = {name.partition(".")[0] for name in modules}
        self._names = {*_ALWAYS_IMPORTED, *collector.stop_watching_imports(), *imported}
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules.values())
        self._files = [file for file in files if isinstance(file, str)]
        self._files.append(records.CONDA_SCRIPTS)
        libraries = list(filter(_is_library, sys.path))
        path_files = pth_files(libraries)
        self._pth_folders = list(pth_folders(path_files))
        self._at_start: list[object] | None = self._fingerprint(os.getcwd())
        # A file that changed during the start may have been read before the change. The agent touched the working
        # folder just before it started this process.
        if max(map(_change_time, (*self._files, *path_files, *libraries))) > os.stat(".").st_mtime_ns:
            self._at_start = None

    def matches(self, folder: str) -> bool:
        """Return True if a kernel that started now in `folder` would import the same code."""
        return not early_start_obstacle(os.environ) and self._fingerprint(folder) == self._at_start

    def _fingerprint(self, folder: str) -> list[object]:
        optional_paths = (*self._pth_folders, *path_entries(os.environ, "LD_LIBRARY_PATH", "LD_PRELOAD"))
        fingerprint: list[object] = [
            *map(_stamp, self._files),
            *(self._describe_entry(entry or folder) for entry in _sys_path_for(folder)),
            *map(os.path.exists, optional_paths),
        ]
        if "matplotlib" in self._names:
            for config_folder in (folder, os.path.expanduser("~/.config/matplotlib")):
                fingerprint.append(_stamp(f"{config_folder}/matplotlibrc"))
        return fingerprint

    def _describe_entry(self, entry: str) -> object:
        """Describe an entry of `sys.path`, as far as it affects what has been imported."""
        if not _is_library(entry):
            return self._shadowing_modules(entry)
        if not entry.startswith(_LAYER):
            return _stamp(entry), list(map(_stamp, pth_files([entry])))
        # A folder's kept layer replaces the layer that the kernel started on, so compare contents and not times.
        try:
            return self._relevant_names(entry), {file: Path(file).read_bytes() for file in pth_files([entry])}
        except OSError:
            return None

    def _shadowing_modules(self, folder: str) -> set[str]:
        """Return the modules and packages in `folder` whose names this process has tried to import."""
        try:
            names = self._relevant_names(folder)
        except OSError:
            return set()
        return {
            name
            for name in names
            if name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{folder}/{name}/__init__.py")
        }

    def _relevant_names(self, folder: str) -> set[str]:
        return {name for name in os.listdir(folder) if name.partition(".")[0] in self._names}


_import_state: _ImportState


def prepare(preload: list[str]) -> None:
    """Import the `preload` modules. Print, as JSON, the kernel's memory and the imports that failed."""
    global _import_state  # noqa: PLW0603
    failures = {}
    with contextlib.redirect_stdout(io.StringIO()):
        for name in preload:
            try:
                importlib.import_module(name)
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
    with contextlib.suppress(Exception):  # IPython would otherwise set up its formatters during the first cell
        _shell().display_formatter.format(False)
    _import_state = _ImportState()
    gc.freeze()
    with open("/proc/self/statm") as sizes:
        _, resident, shared = map(int, sizes.read().split()[:3])
    print(json.dumps({"memory": (resident - shared) * os.sysconf("SC_PAGE_SIZE"), "failures": failures}))


def check(folder: str) -> None:
    """Raise RuntimeError if this kernel could not be adopted in `folder` now."""
    if not _import_state.matches(folder):
        raise RuntimeError("A kernel that started now would import something else.")


def adopt(folder: str, session: str | None) -> None:
    """Move into `folder`. Update everything that recorded the working folder or the notebook's name at the start."""
    check(folder)
    os.chdir(folder)
    cwd = os.getcwd()
    shell = _shell()
    shell.starting_dir = cwd
    sys.path[:] = _sys_path_for(cwd)
    history = shell.history_manager
    history.new_session()
    getattr(history, "outputs", {}).clear()  # what `prepare` printed would count as the first cell's output
    history.dir_hist[:] = [Path(cwd) if isinstance(history.dir_hist[0], Path) else cwd]
    if process := sys.modules.get("multiprocessing.process"):
        process.ORIGINAL_DIR = cwd  # type: ignore[attr-defined]
    if session:
        os.environ["JPY_SESSION_NAME"] = session
        if "__session__" in type(shell.kernel).__init__.__code__.co_consts:  # an old ipykernel does not set it
            shell.user_ns["__session__"] = session
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None:  # the folder was missing, but may have come with the workspace
            del sys.path_importer_cache[entry]
    importlib.invalidate_caches()
    importlib.reload(baseline)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def _sys_path_for(folder: str) -> list[str]:
    """Return `sys.path` as if the kernel had started in `folder`. An old ipykernel puts its first folder on it."""
    return [folder if entry == records.WARM_KERNEL_FOLDER else entry for entry in sys.path]


def _is_library(entry: str) -> bool:
    """Return True for a folder of installed code. Any change there matters, whereas a workspace changes often."""
    return entry.endswith(("site-packages", "dist-packages")) or entry.startswith(f"{sys.base_prefix}/lib/")


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _change_time(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
