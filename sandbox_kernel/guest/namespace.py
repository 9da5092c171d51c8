"""Saving a kernel's variables, and loading them in another. Only a guest ever unpickles them.

The file is a line of JSON, with its `format`, the names that were `saved`, and the cause for each `unsaved` one;
then one pickle, so that what variables share stays shared; and then the memory of NumPy's arrays.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
import types
import warnings
from typing import IO, Any

from ..text import printable
from ..wire import records
from .kernel import baseline
from .pickling import blocks, importable, libraries, sentinels, unpickler
from .pickling.pickler import PROTOCOL, Call, NanPickler, Pickler, cloudpickle

FORMAT = 2

_HISTORY = re.compile(r"_+|_i+|_i?\d+|__\w+__|_exit_code")
_MAX_NAMED = 2000


def live_namespace() -> dict[str, Any]:
    """Saved functions name this one, so it must keep its name and its module."""
    return _shell().user_global_ns  # type: ignore[no-any-return]


def bind(name: str, value: object) -> object:
    """Set a variable as soon as it is loaded, since the notebook's own `__setstate__` or `__hash__` may need it.

    Saved files name this function too.
    """
    _shell().user_ns[name] = value
    return value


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
            _write_what_can_be(file, found, libraries.capture())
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
            for name in head["modules"]:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
            with blocks.reading(f"/proc/self/fd/{file.fileno()}"):  # the same file, even if its name was taken over
                found, lost = unpickler.load(file)
    except FileNotFoundError:
        return {}
    os.unlink(records.SAVED_VARIABLES)
    shell = _shell()
    setters = [found.pop(name) for name in head.get("libraries", ()) if name in found]
    shell.user_ns.update(found)
    for name in lost:
        shell.user_ns.pop(name, None)

    def finish() -> None:
        """IPython hides whatever is there when it has started, and cells have a `contextvars` context of their own."""
        shell.events.unregister("pre_execute", finish)
        for name in names:
            shell.user_ns_hidden.pop(name, None)
        for setter in setters:
            setter()

    names = list(found)
    shell.events.register("pre_execute", finish)
    return {**head["unsaved"], **lost}


def _write_what_can_be(file: IO[bytes], found: dict[str, Any], states: dict[str, Any]) -> None:
    imports = importable.Imports()
    with contextlib.suppress(Exception):  # an object's own methods can fail in any way
        return _write(file, found, states, {}, imports)
    unsaved = {name: why for name, value in {**found, **states}.items() if (why := _trouble_with(value, imports))}
    file.seek(0)
    file.truncate()
    found = {name: value for name, value in found.items() if name not in unsaved}
    states = {name: value for name, value in states.items() if name not in unsaved}
    return _write(file, found, states, unsaved, imports)


def _write(
    file: IO[bytes], found: dict[str, Any], states: dict[str, Any], unsaved: dict[str, str], imports: importable.Imports
) -> None:
    # After `import xml.dom.minidom`, the variable is `xml` alone.
    packages = tuple(f"{value.__name__}." for value in found.values() if isinstance(value, types.ModuleType))
    head = {
        "format": FORMAT,
        "saved": [name[:200] for name in found][:_MAX_NAMED],
        "unsaved": {name[:200]: why for name, why in list(unsaved.items())[:_MAX_NAMED]},
        "modules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "libraries": list(states),
        "path": [entry for entry in sys.path if isinstance(entry, str) and entry not in baseline.PATH],
        "env": baseline.changed_variables(),
        "folder": baseline.way_to_working_folder(),
    }
    file.write(json.dumps(head).encode() + b"\n")
    modules_first = sorted(found, key=lambda name: not isinstance(found[name], types.ModuleType))
    table = {name: Call(bind, name, found[name]) for name in modules_first} | states
    start = file.tell()
    try:
        pickler = Pickler(sentinels.NanDetector(file), live_namespace, imports)
        pickler.dump(table)
    except sentinels.NanFound:
        file.seek(start)
        file.truncate()
        pickler = NanPickler(file, live_namespace, imports)
        pickler.dump(table)
    pickler.blocks.write(file, cloudpickle.Pickler(file, PROTOCOL).dump)


def _trouble_with(value: object, imports: importable.Imports) -> str | None:
    try:
        Pickler(_Nowhere(), live_namespace, imports).dump(value)
    except Exception as error:
        return unpickler.describe(error)
    return None


def _shell() -> Any:
    return importlib.import_module("IPython").get_ipython()


def save_after_cell() -> None:
    events = importlib.import_module("IPython").get_ipython().events

    def save(*_: object) -> None:
        events.unregister("post_run_cell", save)
        try:
            save(dump := os.urandom(6).hex())
            os.replace(f"{records.SAVED_VARIABLES}-{dump}", records.SAVED_VARIABLES)
        except Exception as error:  # an object's own methods can fail in any way
            print(printable(f"[sandbox] The variables could not be saved, and will be lost: {error!r}", 500))

    events.register("post_run_cell", save)
