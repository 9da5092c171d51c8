"""Rules for objects of the standard library that pickle refuses, or that it would turn into something else."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import logging
import operator
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from . import classes, files

Rule = Callable[[Any], Any]


def rule_for(kind: type) -> Rule | None:
    """Return the function that reduces objects of this type, if there is one here."""
    return next((rule for base, rule in _RULES.items() if issubclass(kind, base)), None)


def refusal(what: str) -> Rule:
    """Return a rule that refuses every object, and tells the user that it is `what`."""

    def refuse(_: object) -> None:
        raise pickle.PicklingError(f"it is, or holds, {what}")

    return refuse


def _reduce_cached_function(function: Any) -> Any:
    """Reduce a cached function with an empty cache. One that a module defines is imported from that module."""
    owner = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "<unnamed>").split("."):
        owner = getattr(owner, name, None)
    if owner is function:
        return NotImplemented
    arguments = function.__wrapped__, function.cache_parameters()
    return load_cached_function, arguments, vars(function), None, None, classes.load_attributes


def load_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_lock(lock: Any) -> Any:
    if not repr(lock).startswith("<unlocked"):  # an RLock has no other way to tell, before Python 3.14
        raise pickle.PicklingError("it is, or holds, a lock that is held")
    return load_lock, (isinstance(lock, _RLOCK),)


def load_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _reduce_process(process: Any) -> Any:
    return refusal("a running process")(process) if process.poll() is None else NotImplemented


def _reduce_thread_local(local: Any) -> Any:
    if type(local) is not threading.local:
        return NotImplemented
    return threading.local, (), dict(local.__dict__), None, None, classes.load_attributes


def _reduce_dict_view(view: Any) -> Any:
    """Reduce a view so that it still follows its dictionary, which only the garbage collector can find."""
    method = type(view).__name__.rpartition("_")[2]
    base = collections.OrderedDict if type(view).__name__.startswith("o") else dict
    return getattr(base, method), tuple(gc.get_referents(view))


def _reduce_mapping_proxy(proxy: Any) -> Any:
    return load_mapping_proxy, tuple(gc.get_referents(proxy))


def load_mapping_proxy(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def _reduce_memoryview(view: Any) -> Any:
    """Reduce a memoryview as a view of its owner. cloudpickle would turn it into bytes."""
    import ctypes

    if not view.c_contiguous:
        raise pickle.PicklingError("it is, or holds, a memoryview with gaps")
    owner = view.obj
    start = 0
    if not view.nbytes or isinstance(owner, bytes):
        owner = view.tobytes()
    elif view.nbytes != memoryview(owner).nbytes:
        part, whole = (ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in (view, owner))
        start = part - whole
    arguments = owner, start, view.nbytes, view.format, view.shape, view.readonly
    load_memoryview(*arguments)  # it raises now for a format that it could not load
    return load_memoryview, arguments


def load_memoryview(owner: Any, start: int, size: int, format: Any, shape: Any, is_read_only: bool) -> Any:
    view = memoryview(owner).cast("B")[start : start + size]
    view = view.cast(format, shape) if size else view
    return view.toreadonly() if is_read_only else view


def _reduce_weak_reference(reference: Any) -> Any:
    if type(reference) is not weakref.ref:
        return NotImplemented
    return load_weak_reference, (reference(), reference.__callback__)


def load_weak_reference(target: object, callback: Any) -> Any:
    return weakref.ref(set()) if target is None else weakref.ref(target, callback)


def _reduce_weak_dictionary(mapping: Any) -> Any:
    base = weakref.WeakKeyDictionary if isinstance(mapping, weakref.WeakKeyDictionary) else weakref.WeakValueDictionary
    own = {name: value for name, value in vars(mapping).items() if name not in vars(base())}
    return classes.load_constructed, (type(mapping), base, ()), own or None, None, iter(list(mapping.items()))


def _reduce_match(match: Any) -> Any:
    arguments = match.re, match.string, match.pos, match.endpos, match.regs
    load_match(*arguments)
    return load_match, arguments


def load_match(pattern: Any, text: Any, start: int, end: int, spans: Any) -> Any:
    """Find a match again by searching, since a match object cannot be constructed."""
    for position in (start, spans[0][0]):
        for method in (pattern.search, pattern.fullmatch):
            if (match := method(text, position, end)) and match.regs == spans:
                return match
    raise pickle.PicklingError("it is, or holds, a match that searching again does not find")


def _reduce_sort_key(key: Any) -> Any:
    parts = [part for part in gc.get_referents(key) if part is not type(key)]
    return (functools.cmp_to_key, tuple(parts)) if len(parts) == 1 else NotImplemented


def _reduce_file_handler(handler: Any) -> Any:
    """Reduce a log handler so that it reopens its file for the next record, and appends to it."""
    state = {**vars(handler), "stream": None, "mode": "a"}
    return classes.load_allocated, (type(handler), object, ()), state


def _reduce_context_variable(variable: Any) -> Any:
    def get(context: contextvars.Context) -> tuple[Any, ...]:
        try:
            return (context.run(variable.get),)
        except LookupError:
            return ()

    return load_context_variable, (variable.name, get(contextvars.Context()), get(contextvars.copy_context()))


def load_context_variable(name: str, default: Any, value: Any) -> Any:
    variable = contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
    if value:
        variable.set(value[0])
    return variable


_RLOCK = type(threading.RLock())
_RULES: dict[type, Rule] = {
    **dict.fromkeys(files.TYPES, files.reduce_file),
    type(functools.lru_cache(len)): _reduce_cached_function,
    type(threading.Lock()): _reduce_lock,
    _RLOCK: _reduce_lock,
    threading.local: _reduce_thread_local,
    threading.Thread: refusal("a thread"),
    subprocess.Popen: _reduce_process,
    tempfile.TemporaryDirectory: refusal("a temporary folder"),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), _reduce_dict_view),
    types.MappingProxyType: _reduce_mapping_proxy,
    memoryview: _reduce_memoryview,
    weakref.ref: _reduce_weak_reference,
    weakref.WeakKeyDictionary: _reduce_weak_dictionary,
    weakref.WeakValueDictionary: _reduce_weak_dictionary,
    re.Match: _reduce_match,
    struct.Struct: lambda layout: (type(layout), (layout.format,)),
    type(functools.cmp_to_key(operator.sub)): _reduce_sort_key,
    logging.FileHandler: _reduce_file_handler,
    contextvars.ContextVar: _reduce_context_variable,
}
