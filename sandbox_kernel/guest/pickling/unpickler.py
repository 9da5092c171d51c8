"""Unpickling a table of variables, where one that cannot be made again must not take the others with it."""

from __future__ import annotations

import contextlib
import gc
import pickle
import types
from collections.abc import Callable
from typing import IO, Any

from . import sentinels

_TAKEN = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2}
"""How many values each takes off the stack, to put one back."""
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
"""Likewise, to fill the one below them."""
_FILLING_TO_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)


def load(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, str]]:
    """The variables that are whole, and for each of the others the cause."""
    start = file.tell()
    with contextlib.suppress(Exception):  # an object's own methods can fail in any way
        return _Unpickler(file).load(), {}
    file.seek(start)
    forgiving = _Forgiving(file)
    found = forgiving.load()
    lost = {name: why for name, value in found.items() if (why := forgiving.trouble_in(value))}
    return {name: value for name, value in found.items() if name not in lost}, lost


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:200].encode(errors="replace").decode()
    except Exception:
        return type(error).__name__


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, module: str) -> object:
        return sentinels.load_nan(module)


class _Broken:
    """In the place of what could not be made."""


class _Forgiving(pickle._Unpickler):
    """Python's own unpickler, which is slow, but whose steps can be watched."""

    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._broken: dict[int, tuple[object, str]] = {}
        self._made: set[int] = set()
        self.dispatch = steps = dict(self.dispatch)  # type: ignore[misc]
        for code in (*_TAKEN, *_FILLING, *_FILLING_TO_MARK):
            steps[code[0]] = self._guarded(code, steps[code[0]])

    def persistent_load(self, module: str) -> object:
        return sentinels.load_nan(module)

    def trouble_in(self, value: object) -> str | None:
        """The search stays among what was loaded, or it would reach the whole process."""
        self._made = self._made or set(map(id, self.memo.values()))
        pending, seen = [value], set()
        while pending:
            if id(value := pending.pop()) in self._broken:
                return self._broken[id(value)][1]
            is_inside = id(value) in self._made or type(value) in (dict, list, tuple)
            if is_inside and id(value) not in seen and not _leads_outside(value):
                seen.add(id(value))
                pending += gc.get_referents(value)
        return None

    def _guarded(self, code: bytes, step: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(_: object) -> None:
            if code in _FILLING_TO_MARK:
                stack, marks = self.metastack[-1], len(self.metastack) - 1
                height, used = len(stack), stack[-1:]
            else:
                stack, marks = self.stack, len(self.metastack)
                height = len(stack) - (_TAKEN.get(code) or _FILLING[code])
                used = stack[height - (code in _FILLING) :]
            try:
                step(self)
            except Exception as error:
                self.stack, self.append = stack, stack.append
                del self.metastack[marks:], stack[height:]
                if code in _TAKEN:
                    stack.append(_Broken())
                parts = (part for value in used for part in (value, *(value if type(value) is tuple else ())))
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
