"""Saving a kernel's namespace, and loading it in another kernel. Only a guest ever unpickles it.

The file is a line of JSON, with its `format`, the names that were `saved`, and the cause for each `unsaved` one;
then one pickle, so that what variables share stays shared; and then the memory of NumPy's arrays.

Saved files name this module's `live_namespace` and `bind`. Do not move or rename the module or those functions.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable
from typing import IO, Any

from ..text import printable
from ..wire import records
from .kernel import baseline
from .pickling import blocks, importable, libraries, sentinels
from .pickling.classes import PROTOCOL
from .pickling.pickler import Call, NanPickler, Pickler, cloudpickle

FORMAT = 2

_IPYTHON_NAMES = re.compile(r"_+|_i+|_i?\d+|__\w+__|_exit_code")
_MAX_NAMED = 2000

_CREATING = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2}
"""The opcodes that create an object, with the number of values that each takes off the stack."""
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
"""The opcodes that fill the object below their values, with the number of those values."""
_FILLING_TO_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)


def live_namespace() -> dict[str, Any]:
    """Return the notebook's globals. A saved function gets its globals from this call when it is loaded."""
    return _shell().user_global_ns  # type: ignore[no-any-return]


def bind(name: str, value: object) -> object:
    """Set a variable as soon as it is loaded, since the notebook's own `__setstate__` or `__hash__` may need it."""
    _shell().user_ns[name] = value
    return value


class _NullFile:
    def write(self, data: object) -> None:
        pass


def save(dump: str) -> None:
    """Write the notebook's variables to a new file whose name ends in `dump`. Leave no file if that fails."""
    shell = _shell()
    path = f"{records.SAVED_VARIABLES}-{dump}"
    hidden = shell.user_ns_hidden
    missing = object()
    variables = {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and not _IPYTHON_NAMES.fullmatch(name) and hidden.get(name, missing) is not value
    }
    try:
        with warnings.catch_warnings(), open(path, "wb") as file:
            warnings.simplefilter("ignore")
            _write_picklable(file, variables, libraries.capture())
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def load() -> list[str]:
    """Load and delete the saved file, if there is one. Return a notice for each thing that does not come back."""
    try:
        with warnings.catch_warnings(), open(records.SAVED_VARIABLES, "rb") as file:
            warnings.simplefilter("ignore")
            header = json.loads(file.readline())
            if header["format"] > FORMAT:
                return _notices_of(dict.fromkeys(header["saved"], "a newer sandbox-kernel saved it"))
            sys.path += [entry for entry in header["path"] if entry not in sys.path]
            os.environ.update(header.get("env", {}))
            notices = _return_to(header.get("folder", "."))
            for name in header["modules"]:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
            with blocks.reading(f"/proc/self/fd/{file.fileno()}"):  # the same file, even if its name was taken over
                variables, lost = _load_variables(file)
    except FileNotFoundError:
        return []
    os.unlink(records.SAVED_VARIABLES)
    shell = _shell()
    setters = [variables.pop(name) for name in header.get("libraries", ()) if name in variables]
    shell.user_ns.update(variables)
    for name in lost:
        shell.user_ns.pop(name, None)

    def finish() -> None:
        """Unhide the variables and restore the libraries' state, just before the first cell.

        IPython hides every name that exists when it has started, and cells run in a `contextvars` context of their own.
        """
        shell.events.unregister("pre_execute", finish)
        for name in names:
            shell.user_ns_hidden.pop(name, None)
        for setter in setters:
            setter()

    names = list(variables)
    shell.events.register("pre_execute", finish)
    return notices + _notices_of({**header["unsaved"], **lost})


def _notices_of(lost: dict[str, str]) -> list[str]:
    return [f"The variable {name} did not come back: {why}" for name, why in lost.items()]


def _return_to(folder: str) -> list[str]:
    """Change to the saved working directory. Return a notice if that is not as it was.

    A folder in /tmp is made again. Otherwise code that clears its scratch folder would clear the notebook's.
    """
    with contextlib.suppress(OSError):
        was_emptied = folder.startswith("/tmp/") and not os.path.isdir(folder)
        if was_emptied:
            os.makedirs(folder)
        os.chdir(folder)
        return [f"The working directory {folder} is empty now, since /tmp is not saved."] if was_emptied else []
    return [f"The working directory {folder} is not there any more. The code now works in {os.getcwd()}."]


def _write_picklable(file: IO[bytes], variables: dict[str, Any], states: dict[str, Any]) -> None:
    """Write all the variables. If that fails, try each alone, and write those that can be pickled."""
    imports = importable.ImportChecker()
    with contextlib.suppress(Exception):  # an object's own methods can fail in any way
        return _write(file, variables, states, {}, imports)
    unsaved = {
        name: reason for name, value in {**variables, **states}.items() if (reason := _pickling_error(value, imports))
    }
    file.seek(0)
    file.truncate()
    variables = {name: value for name, value in variables.items() if name not in unsaved}
    states = {name: value for name, value in states.items() if name not in unsaved}
    return _write(file, variables, states, unsaved, imports)


def _write(
    file: IO[bytes],
    variables: dict[str, Any],
    states: dict[str, Any],
    unsaved: dict[str, str],
    imports: importable.ImportChecker,
) -> None:
    # After `import xml.dom.minidom`, the variable is `xml` alone.
    packages = tuple(f"{value.__name__}." for value in variables.values() if isinstance(value, types.ModuleType))
    header = {
        "format": FORMAT,
        "saved": [name[:200] for name in variables][:_MAX_NAMED],
        "unsaved": {name[:200]: reason for name, reason in list(unsaved.items())[:_MAX_NAMED]},
        "modules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "libraries": list(states),
        "path": [entry for entry in sys.path if isinstance(entry, str) and entry not in baseline.PATH],
        "env": baseline.changed_env(),
        "folder": baseline.working_folder(),
    }
    file.write(json.dumps(header).encode() + b"\n")
    modules_first = sorted(variables, key=lambda name: not isinstance(variables[name], types.ModuleType))
    table = {name: Call(bind, name, variables[name]) for name in modules_first} | states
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


def _pickling_error(value: object, imports: importable.ImportChecker) -> str | None:
    """Return why a value cannot be pickled, or None if it can be."""
    try:
        Pickler(_NullFile(), live_namespace, imports).dump(value)
    except Exception as error:
        return _describe(error)
    return None


def _shell() -> Any:
    return importlib.import_module("IPython").get_ipython()


def save_after_cell() -> None:
    """Save the namespace when this cell ends, for the kernel of the box that is about to replace this one."""
    events = _shell().events

    def save_once(*_: object) -> None:
        events.unregister("post_run_cell", save_once)
        try:
            dump = os.urandom(6).hex()
            save(dump)
            os.replace(f"{records.SAVED_VARIABLES}-{dump}", records.SAVED_VARIABLES)
        except Exception as error:  # an object's own methods can fail in any way
            print(printable(f"[sandbox] The variables could not be saved, and will be lost: {error!r}", 500))

    events.register("post_run_cell", save_once)


def _load_variables(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the variables that loaded completely, and the cause for each of the others.

    One that cannot be loaded does not take the others with it.
    """
    start = file.tell()
    with contextlib.suppress(Exception):  # an object's own methods can fail in any way
        return _Unpickler(file).load(), {}
    file.seek(start)
    tolerant = _TolerantUnpickler(file)
    found = tolerant.load()
    lost = {name: reason for name, value in found.items() if (reason := tolerant.error_in(value))}
    return {name: value for name, value in found.items() if name not in lost}, lost


def _describe(error: BaseException) -> str:
    """Return a short line about an error, even if the error's own `__str__` fails."""
    try:
        return f"{type(error).__name__}: {error}"[:200].encode(errors="replace").decode()
    except Exception:
        return type(error).__name__


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, module: str) -> object:
        return sentinels.load_nan(module)


class _Broken:
    """A stand-in for an object that could not be created."""


class _TolerantUnpickler(pickle._Unpickler):
    """The pure-Python unpickler, with a guard on each step that can run an object's own code. It is slow."""

    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._broken: dict[int, tuple[object, str]] = {}
        self._loaded_ids: set[int] = set()
        self.dispatch = steps = dict(self.dispatch)  # type: ignore[misc]
        for code in (*_CREATING, *_FILLING, *_FILLING_TO_MARK):
            steps[code[0]] = self._guarded(code, steps[code[0]])

    def persistent_load(self, module: str) -> object:
        return sentinels.load_nan(module)

    def error_in(self, value: object) -> str | None:
        """Return the cause if `value` holds a broken object.

        The search stays among the loaded objects. Otherwise it would reach the whole process.
        """
        self._loaded_ids = self._loaded_ids or set(map(id, self.memo.values()))
        pending = [value]
        seen = set()
        while pending:
            value = pending.pop()
            if id(value) in self._broken:
                return self._broken[id(value)][1]
            is_inside = id(value) in self._loaded_ids or type(value) in (dict, list, tuple)
            if is_inside and id(value) not in seen and not _leads_outside(value):
                seen.add(id(value))
                pending += gc.get_referents(value)
        return None

    def _guarded(self, code: bytes, step: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap a step, so that on failure it leaves the stack as a success would, and marks its object as broken."""

        def guarded(_: object) -> None:
            if code in _FILLING_TO_MARK:
                stack = self.metastack[-1]
                marks = len(self.metastack) - 1
                height = len(stack)
                used = stack[-1:]
            else:
                stack = self.stack
                marks = len(self.metastack)
                height = len(stack) - (_CREATING.get(code) or _FILLING[code])
                used = stack[height - 1 :] if code in _FILLING else stack[height:]
            try:
                step(self)
            except Exception as error:
                self.stack = stack
                self.append = stack.append
                del self.metastack[marks:], stack[height:]
                if code in _CREATING:
                    stack.append(_Broken())
                parts = (part for value in used for part in (value, *(value if type(value) is tuple else ())))
                # If a part was broken already, its error is the real cause.
                first = next((self._broken[id(part)][1] for part in parts if id(part) in self._broken), None)
                self._broken.setdefault(id(stack[-1]), (stack[-1], first or _describe(error)))
                if code == pickle.REDUCE and _is_setting_state(stack, used[1]):
                    self._broken.setdefault(id(stack[-2]), (stack[-2], first or _describe(error)))

        return guarded


def _is_setting_state(stack: list[Any], arguments: Any) -> bool:
    """Return whether the call that was just made filled in the object below it, as a pickle's state setter does."""
    return len(stack) > 1 and type(arguments) is tuple and len(arguments) == 2 and arguments[0] is stack[-2]


def _leads_outside(value: object) -> bool:
    return isinstance(value, types.ModuleType) or (type(value) is dict and "__builtins__" in value)
