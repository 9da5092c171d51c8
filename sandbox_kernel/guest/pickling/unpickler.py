"""Unpickling a table of variables, so that one that cannot be loaded does not take the others with it."""

from __future__ import annotations

import contextlib
import gc
import pickle
import types
from collections.abc import Callable
from typing import IO, Any

from . import sentinels

_CREATING = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2}
"""The opcodes that create an object, with the number of values that each takes off the stack."""
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
"""The opcodes that fill the object below their values, with the number of those values."""
_FILLING_TO_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)


def load(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the variables that loaded completely, and the cause for each of the others."""
    start = file.tell()
    with contextlib.suppress(Exception):  # an object's own methods can fail in any way
        return _Unpickler(file).load(), {}
    file.seek(start)
    tolerant = _TolerantUnpickler(file)
    found = tolerant.load()
    lost = {name: reason for name, value in found.items() if (reason := tolerant.error_in(value))}
    return {name: value for name, value in found.items() if name not in lost}, lost


def describe(error: BaseException) -> str:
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
                self._broken.setdefault(id(stack[-1]), (stack[-1], first or describe(error)))
                if code == pickle.REDUCE and _is_setting_state(stack, used[1]):
                    self._broken.setdefault(id(stack[-2]), (stack[-2], first or describe(error)))

        return guarded


def _is_setting_state(stack: list[Any], arguments: Any) -> bool:
    """Return whether the call that was just made filled in the object below it, as a pickle's state setter does."""
    return len(stack) > 1 and type(arguments) is tuple and len(arguments) == 2 and arguments[0] is stack[-2]


def _leads_outside(value: object) -> bool:
    return isinstance(value, types.ModuleType) or (type(value) is dict and "__builtins__" in value)
