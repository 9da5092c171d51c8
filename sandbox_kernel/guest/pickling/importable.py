"""Checks on which modules and files the next kernel will find."""

from __future__ import annotations

import os
import pickle
import sys
import sysconfig

_TEMPORARY = ("/tmp", "/dev/shm")
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


def is_temporary(path: str) -> bool:
    """Return True if a file will vanish with the box. A folder that is mounted below /tmp will not."""
    path = os.path.realpath(path)
    while not (path in _TEMPORARY or os.path.ismount(path)):
        path = os.path.dirname(path)
    return path in _TEMPORARY


def is_standard(module: str) -> bool:
    """Return whether a module that has been imported is part of the standard library."""
    top = module.partition(".")[0]
    is_in_folder = _file_of(top).startswith(_STANDARD_LIBRARY) and not is_installed(top)
    return top != "__main__" and (is_in_folder or top in sys.builtin_module_names)


def is_installed(module: str) -> bool:
    """Return True if an imported module belongs to an installed package."""
    return "-packages/" in _file_of(module)


def _file_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", None) or "")


class ImportChecker:
    """A cache, for one save, of which packages a new kernel could import."""

    def __init__(self) -> None:
        self._answers: dict[str, bool] = {}

    def can_import(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top not in self._answers:
            self._answers[top] = _can_import(top)
        return self._answers[top]

    def require(self, module: str) -> None:
        """Raise PicklingError if a new kernel could not import this module."""
        if not self.can_import(module):
            raise pickle.PicklingError(f"it needs the module {module}, which a new kernel could not import")


def _can_import(top: str) -> bool:
    file = _file_of(top)
    if not file:  # built in, a namespace package, or made by importing an extension
        return top != "__main__"
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return top != "__main__" and not is_temporary(file) and any(finder.find_spec(top, None) for finder in finders)
