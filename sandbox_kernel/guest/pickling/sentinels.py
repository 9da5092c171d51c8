"""A module's values that are compared by identity, such as `numpy.nan` or an `object()`. They must not become copies.

Pickle shows a float to no hook but `persistent_id`, which costs a call for every object. So variables are first
pickled without that hook, into a `NanDetector`, and only if a NaN turns up are they pickled again with it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import pickle
import struct
import sys
import types
from typing import IO, Any

from . import classes, importable

_PICKLED_NAN = pickle.BINFLOAT + struct.pack(">d", math.nan)
_MAX_FRAME = 1 << 20  # pickle writes floats in frames of about 64 KiB; a much longer write is one string


class NanFound(Exception):
    """The pickle that is being written holds a NaN."""


class NanDetector:
    """Passes a pickle on to a file, and raises NanFound at its first NaN."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> None:
        if type(data) is bytes and len(data) < _MAX_FRAME and _PICKLED_NAN in data:
            raise NanFound
        self._file.write(data)


def nan_modules() -> dict[int, str]:
    """Return the names of the imported modules that have a `nan`, by the id of that `nan`."""
    modules = (sys.modules.get(name) for name in ("numpy", "cmath", "math"))
    return {id(module.nan): module.__name__ for module in modules if module and hasattr(module, "nan")}


@functools.cache
def load_nan(module: str) -> object:
    """Return a module's `nan`. If the module has gone, nothing can be compared with it, and any NaN will do."""
    return _import_attribute(module, "nan", math.nan)


def can_be_sentinel(kind: Any) -> bool:
    """Return whether a type is a library's, and its instances are plain objects that are compared by identity."""
    is_plain = kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)
    is_from_library = not classes.is_from_notebook(kind) and not classes.has_own_reduce(kind)
    return is_plain and is_from_library and kind.__eq__ is object.__eq__


class Finder:
    """Finds, for one save, the module that each sentinel belongs to."""

    def __init__(self, imports: importable.ImportChecker) -> None:
        self._imports = imports
        self._locations: dict[type, dict[int, tuple[str, str]]] = {}

    def reduce(self, value: object) -> Any:
        """Reduce a sentinel to its module and name. Leave any other object to pickle."""
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        if attributes and "sentinel" not in kind.__name__.lower():
            return NotImplemented
        if kind not in self._locations:
            self._locations[kind] = self._search(kind)
        location = self._locations[kind].get(id(value))
        return (load_sentinel, (*location, kind, attributes)) if location else NotImplemented

    def _search(self, kind: type) -> dict[int, tuple[str, str]]:
        """Return the module and name of each instance of `kind` that is a module's variable."""
        found: dict[int, tuple[str, str]] = {}
        for module_name, module in list(sys.modules.items()):
            if not issubclass(type(module), types.ModuleType):
                continue
            variables = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
            if variables.get("__name__") == "__main__" or kind not in map(type, list(variables.values())):
                continue
            names = [name for name, value in list(variables.items()) if type(value) is kind and name.strip("_")]
            if self._imports.can_import(module_name):
                for name in sorted(names, key=str.islower):  # constants first, since a variable may have been set
                    found.setdefault(id(variables[name]), (module_name, name))
        return found


def load_sentinel(module: str, name: str, kind: type, attributes: dict[str, Any]) -> object:
    """Return a module's sentinel, or a copy if it has none, as when the notebook itself had put it there."""
    value = _import_attribute(module, name, None)
    if type(value) is not kind:
        value = object.__new__(kind)
        if attributes:
            classes.load_attributes(value, attributes)
    return value


def _import_attribute(module: str, name: str, default: object) -> object:
    with contextlib.suppress(ImportError, AttributeError):
        return getattr(importlib.import_module(module), name)
    return default
