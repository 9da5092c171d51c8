"""Telling the user, once, that a file saved under `~` is not in their own home folder.

The same goes for `../r.csv` from a workspace directly below /tmp, since the sandbox has a /tmp of its own.
The folder is searched after a cell, so it does not matter which program wrote the file.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable
from typing import Any

from ...errors import SandboxError
from ...text import printable
from ..files.walk import ignore_error, walk

_TMP = "/tmp"
_MAX_ENTRIES = 5000
_QUICK_SEARCH = 0.0001
"""Seconds. A search that takes longer is repeated after a pause, a change to the folder itself, or a likely cell."""
_PAUSE_PER_SEARCH = 200
_MAY_WRITE = re.compile(r"~|[Hh]ome|HOME|^\s*[!%]", re.MULTILINE)
_FILE_CLOCK = 5
"""Linux's CLOCK_REALTIME_COARSE, by which files are stamped."""
_DOWNLOADS = ("node_modules", "nltk_data", "scikit_learn_data", "seaborn-data", "tensorflow_datasets", "gensim-data")


def watch(events: Any, status: Callable[[], dict[str, Any]]) -> None:
    """Watch the home folder, and /tmp if the workspace is directly below it, through IPython's `events`."""
    folders = [os.path.expanduser("~")]
    if os.path.dirname(os.getcwd()) == _TMP:
        folders.append(_TMP)
    for folder in folders:
        watcher = _Watcher(folder, status)
        events.register("pre_run_cell", watcher.before_cell)
        events.register("post_run_cell", watcher.after_cell)


class _Watcher:
    """Searches one folder after cells, until it has printed its notice."""

    def __init__(self, folder: str, status: Callable[[], dict[str, Any]]) -> None:
        self._folder = folder
        self._status = status
        self._since = 0
        self._has_notified = False
        self._folder_mtime = 0
        self._last_search = 0.0
        self._search_cost = 0.0

    def before_cell(self, *_: object) -> None:
        self._since = self._since or time.clock_gettime_ns(_FILE_CLOCK)

    def after_cell(self, result: Any) -> None:
        """Print the notice if it is due. Code from `run_code` has no history, and its output is left as it is."""
        if self._has_notified or not (self._since and result and result.info.store_history):
            return
        with contextlib.suppress(OSError, SandboxError):
            if self._is_search_due(result.info.raw_cell) and (path := self._timed_search()):
                print(printable(f"[sandbox] {notice(path, self._folder, self._status())}"))
                self._has_notified = True

    def _is_search_due(self, code: str) -> bool:
        """Return True if a search is cheap, or this cell is likely to have written to the folder.

        Searching a large folder after every cell would slow short cells.
        """
        before = self._folder_mtime
        self._folder_mtime = os.stat(self._folder).st_mtime_ns
        is_cheap = self._search_cost < max(_QUICK_SEARCH, (time.monotonic() - self._last_search) / _PAUSE_PER_SEARCH)
        return is_cheap or self._folder_mtime != before or _MAY_WRITE.search(code) is not None

    def _timed_search(self) -> str | None:
        start = time.thread_time()
        path = find_new_file(self._folder, self._since)
        self._search_cost = time.thread_time() - start
        self._last_search = time.monotonic()
        return path


def find_new_file(top: str, since: int) -> str | None:
    """Return an ordinary file below `top` that was written or put there after `since`, in nanoseconds.

    The search is breadth first, follows no symlink, and skips hidden files, caches and mounted folders.
    In /tmp it skips all folders, and the names that `tempfile` and `mktemp` make.
    """

    def is_skipped(entry: os.DirEntry[str]) -> bool:
        return entry.name.startswith(".") or (top == _TMP and (entry.name.startswith("tmp") or entry.is_dir()))

    def enter(folder: os.DirEntry[str]) -> bool:
        return not (is_skipped(folder) or _is_cache(folder) or os.path.ismount(folder.path))

    for entry in itertools.islice(walk(top, iter, enter, ignore_error), _MAX_ENTRIES):
        with contextlib.suppress(OSError):
            if not is_skipped(entry) and entry.is_file(follow_symlinks=False) and entry.stat().st_ctime_ns >= since:
                return entry.path
    return None


def _is_cache(folder: os.DirEntry[str]) -> bool:
    return "cache" in folder.name.lower() or folder.name in _DOWNLOADS or os.path.exists(f"{folder.path}/CACHEDIR.TAG")


def notice(path: str, folder: str, status: dict[str, Any]) -> str:
    """Return the notice that says where a file is, how long it lasts, and how to fetch it."""
    from ...views.formatting import shell_command  # this imports every view, which a kernel's start must not wait for

    if folder == _TMP:
        place = f"{path} is in the sandbox's own /tmp"
    else:
        place = f"~/{os.path.relpath(path, folder)} is in the sandbox's home folder"
    is_kept = status["kept"] and folder != _TMP
    fate = "It is kept for this folder until a reset or a restore" if is_kept else "It is deleted with the sandbox"
    fetch = shell_command(["jupyter", "sandbox", "download", status["name"], path])
    return f"{place}, not in yours. {fate}. To fetch it, run `{fetch}` in a terminal while this kernel runs."
