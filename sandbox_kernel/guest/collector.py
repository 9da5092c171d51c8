"""The first of our code to run in a kernel's process, before IPython is imported.

The .pth file in every layer calls `hold` by this module's name, and layers are kept. Do not move or rename either.

It pauses the garbage collector, which saves up to a tenth of the CPU time of a kernel's imports. In a warm kernel it
also watches the imports: see `_MissingModules` and `_SkipHistorySession`.
"""

from __future__ import annotations

import gc
import os
import sys

from ..wire import records

_USUAL_THRESHOLD = gc.get_threshold()
_PAUSED_THRESHOLD = 1_000_000


class _MissingModules:
    """The last finder on `sys.meta_path`. It records failed imports, which a kernel that starts later might find."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        self.names.add(fullname.partition(".")[0])


class _SkipHistorySession:
    """The first finder on `sys.meta_path`. It finds nothing, and makes IPython skip its first history session.

    A warm kernel may be killed unused at any moment. A session of its own would then stand between `%history ~1/`
    and the user's last cells. So it opens its session only when it is adopted.
    """

    def __init__(self) -> None:
        self._is_done = False

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if self._is_done:
            return
        if manager := getattr(sys.modules.get("IPython.core.history"), "HistoryManager", None):
            new_session = manager.new_session

            def skip_once(*_: object) -> None:
                manager.new_session = new_session

            manager.new_session = skip_once
            self._is_done = True


_missing = _MissingModules()
_skip_history = _SkipHistorySession()


def hold() -> None:
    """Pause the garbage collector, if this process is a kernel that is starting and not one of its children."""
    if os.environ.pop(records.STARTING_VARIABLE, None):
        gc.set_threshold(_PAUSED_THRESHOLD)
        gc.callbacks.append(release)  # if nothing else ends the pause, the first collection does
        if os.getcwd() == records.WARM_KERNEL_FOLDER:
            sys.meta_path.insert(0, _skip_history)
            sys.meta_path.append(_missing)


def release(*_: object) -> None:
    """End the pause that `hold` began."""
    if release in gc.callbacks:
        gc.callbacks.remove(release)
        gc.freeze()  # otherwise the first cell would pay for a scan of everything that was imported
        gc.set_threshold(*_USUAL_THRESHOLD)


def stop_watching_imports() -> set[str]:
    """Remove a warm kernel's finders. Return the top-level names that could not be imported."""
    for finder in (_skip_history, _missing):
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
    return _missing.names
