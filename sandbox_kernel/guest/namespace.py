"""Saving a kernel's variables, and loading them in another. Only a guest ever unpickles them.

The file is a line of JSON, with its `format`, the names that were `saved`, and the cause for each `unsaved` one;
and then one pickle, so that what variables share stays shared.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import io
import json
import os
import pickle
import re
import sys
import types
import warnings
from typing import IO, Any, ClassVar

from ..wire import records
from . import outset, salvage

FORMAT = 1

_HISTORY = re.compile(r"_+|_i+|_i?\d+|__\w+__|_exit_code")
_PROTOCOL = 5
_MAX_NAMED = 2000

cloudpickle: Any = importlib.import_module(f"{records.PACKAGE}.cloudpickle.cloudpickle")


def live_namespace() -> dict[str, Any]:
    """Saved functions name this one, so it must keep its name and its module."""
    return _shell().user_global_ns  # type: ignore[no-any-return]


class _Namespace:
    def __reduce__(self) -> tuple[Any, ...]:
        return live_namespace, ()


def _refuse_file(file: object) -> None:
    raise pickle.PicklingError("it is, or holds, an open file")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # cloudpickle would put the rest of a file's text in its place.
    dispatch_table: ClassVar[Any] = collections.ChainMap(
        {io.TextIOWrapper: _refuse_file}, cloudpickle.Pickler.dispatch_table
    )

    def reducer_override(self, value: Any) -> Any:
        """A notebook's function must see the notebook's variables as they are later, and not a copy of some."""
        if type(value).__name__ == "memmap" and getattr(value, "filename", None):
            raise pickle.PicklingError("it is, or holds, a mapped file, and a copy would no longer write to that")
        reduced = super().reducer_override(value)
        is_ours = isinstance(value, types.FunctionType) and value.__globals__ is live_namespace()
        if not is_ours or reduced is NotImplemented:
            return reduced
        make, (code, _, *arguments), (state, slots), *rest = reduced
        return make, (code, _Namespace(), *arguments), (state, {**slots, "__globals__": {}}), *rest


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def save(dump: str) -> None:
    shell, path = _shell(), f"{records.SAVED_VARIABLES}-{dump}"
    missing, hidden = object(), shell.user_ns_hidden
    found = {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and not _HISTORY.fullmatch(name) and hidden.get(name, missing) is not value
    }
    try:
        with warnings.catch_warnings(), open(path, "wb") as file:
            warnings.simplefilter("ignore")
            try:
                _write(file, found, {})
            except Exception:  # an object's own methods can fail in any way
                unsaved = {name: why for name, value in found.items() if (why := _trouble_with(value))}
                file.seek(0)
                file.truncate()
                _write(file, {name: value for name, value in found.items() if name not in unsaved}, unsaved)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def load() -> dict[str, str]:
    """Returns the cause for each variable that does not come back."""
    try:
        with warnings.catch_warnings(), open(records.SAVED_VARIABLES, "rb") as file:
            warnings.simplefilter("ignore")
            head = json.loads(file.readline())
            if head["format"] > FORMAT:
                return dict.fromkeys(head["saved"], "a newer sandbox-kernel saved it")
            sys.path += [entry for entry in head["path"] if entry not in sys.path]
            os.environ.update(head.get("env", {}))
            with contextlib.suppress(OSError):
                os.chdir(head.get("folder", "."))
            found, lost = salvage.load(file)
            for name in head["modules"]:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
    except FileNotFoundError:
        return {}
    os.unlink(records.SAVED_VARIABLES)
    shell = _shell()
    shell.user_ns.update(found)

    def reveal() -> None:
        """IPython hides whatever is there when it has started."""
        shell.events.unregister("pre_execute", reveal)
        for name in names:
            shell.user_ns_hidden.pop(name, None)

    names = list(found)
    shell.events.register("pre_execute", reveal)
    return {**head["unsaved"], **lost}


def _write(file: IO[bytes], found: dict[str, Any], unsaved: dict[str, str]) -> None:
    # After `import xml.dom.minidom`, the variable is `xml` alone.
    packages = tuple(f"{value.__name__}." for value in found.values() if isinstance(value, types.ModuleType))
    head = {
        "format": FORMAT,
        "saved": [name[:200] for name in found][:_MAX_NAMED],
        "unsaved": {name[:200]: why for name, why in list(unsaved.items())[:_MAX_NAMED]},
        "modules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "path": [entry for entry in sys.path if isinstance(entry, str) and entry not in outset.PATH],
        "env": outset.changed_variables(),
        "folder": outset.way_to_working_folder(),
    }
    file.write(json.dumps(head).encode() + b"\n")
    _Pickler(file, _PROTOCOL).dump(found)


def _trouble_with(value: object) -> str | None:
    try:
        _Pickler(_Nowhere(), _PROTOCOL).dump(value)
    except Exception as error:
        return salvage.describe(error)
    return None


def _shell() -> Any:
    return importlib.import_module("IPython").get_ipython()
