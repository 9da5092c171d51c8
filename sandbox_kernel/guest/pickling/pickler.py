"""The pickler, which picks a rule for each type of object."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from ...wire import records
from . import arrays, blocks, classes, importable, sentinels, standard

_KERNEL = "a part of the running kernel"
_DESCRIPTIONS = {
    ("ipywidgets", "Widget"): "a widget, which is tied to the running kernel",
    ("comm", "BaseComm"): "a comm (a channel to the browser), which is tied to the running kernel",
    ("ipykernel", "Comm"): "a comm (a channel to the browser), which is tied to the running kernel",
    ("asyncio", "AbstractEventLoop"): "an event loop, which is tied to the running kernel",
    ("comm", "CommManager"): _KERNEL,
    ("IPython", "EventManager"): _KERNEL,
    ("jupyter_client", "Session"): _KERNEL,
}


cloudpickle: Any = importlib.import_module(f"{records.PACKAGE}.cloudpickle.cloudpickle")


def _describe_kernel_part(kind: type) -> str | None:
    """Return what to call an object of this type if it is tied to the running kernel, or else None."""
    bases = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    for base in bases:
        if base in _DESCRIPTIONS:
            return _DESCRIPTIONS[base]
    packages = {package for package, _ in bases}
    is_part_of_shell = "IPython" in packages and ("traitlets", "Configurable") in bases
    return _KERNEL if is_part_of_shell or "ipykernel" in packages else None


class Call:
    """A value that is unpickled as the result of calling `function`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that applies this package's rules first. Call `blocks.write` after `dump`."""

    def __init__(self, file: Any, namespace: Callable[[], dict[str, Any]], imports: importable.ImportChecker) -> None:
        """Start a pickle. `namespace` returns the notebook's globals, here and in the kernel that loads it."""
        super().__init__(file, classes.PROTOCOL)
        self.blocks = blocks.Writer()
        self._namespace = namespace
        self._imports = imports
        self._frames = arrays.Frames()
        self._sentinels = sentinels.Finder(imports)
        self._rules: dict[type, standard.Rule | None] = {}
        self._cells: dict[int, tuple[object, object]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind not in self._rules:
            self._rules[kind] = self._with_singletons(kind, self._rule_for(kind))
        rule = self._rules[kind]
        return rule(value) if rule else NotImplemented

    def _rule_for(self, kind: type) -> standard.Rule | None:
        if issubclass(kind, type):
            return self._reduce_class
        if kind is types.FunctionType:
            return self._reduce_function
        if issubclass(kind, types.ModuleType):
            return self._reduce_module
        if _is_a(kind, "numpy", "ndarray"):
            return functools.partial(arrays.reduce_array, writer=self.blocks)
        if _is_a(kind, "numpy", "void"):
            return arrays.reduce_record
        if _is_a(kind, "pandas.core.generic", "NDFrame"):
            return self._frames.reduce_frame
        if _is_a(kind, "pandas", "Index"):
            return self._frames.reduce_index
        if classes.is_notebook_enum(kind):
            return classes.reduce_member
        if rule := standard.rule_for(kind):
            return rule
        if part := _describe_kernel_part(kind):
            return standard.refusal(part)
        if sentinels.can_be_sentinel(kind):
            return self._sentinels.reduce
        base = classes.pickling_base(kind)
        if kind not in self.dispatch_table and (classes.has_own_reduce(kind) or kind.__new__ is not base.__new__):
            return functools.partial(classes.reduce_instance, base=base)
        return None

    def _with_singletons(self, kind: type, rule: standard.Rule | None) -> standard.Rule | None:
        """Extend `rule`, so that a module's own instance, such as `os.environ`, is saved by name and not copied.

        An installed package's private instances may be made on demand, and a module beside the notebook may hold the
        user's data. Those are copied, unless they have no state.
        """
        name = kind.__module__
        if issubclass(kind, type) or name not in sys.modules or name in ("__main__", "builtins"):
            return rule
        module = sys.modules[name]
        is_shared = importable.is_standard(name) or name == "numpy.random.mtrand"
        is_installed = importable.is_installed(name)
        names = {
            id(value): attribute
            for attribute, value in list(vars(module).items())
            if type(value) is kind and (is_shared or (is_installed and attribute[:1] != "_") or _is_stateless(value))
        }

        def reduce(value: object) -> Any:
            if id(value) in names:
                return load_module_instance, (module, names[id(value)], kind)
            return rule(value) if rule else NotImplemented

        return reduce if names else rule

    def _reduce_module(self, module: Any) -> Any:
        name = module.__name__
        if name != "__main__" and sys.modules.get(name) is module:
            self._imports.require(name)
        return NotImplemented

    def _reduce_class(self, kind: type) -> Any:
        if classes.is_notebook_enum(kind):
            return classes.reduce_enum(kind)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented:
            self._imports.require(kind.__module__)
        elif reduced[0] is cloudpickle._make_skeleton_class:
            return classes.reduce_class(kind, reduced)
        return reduced

    def _reduce_function(self, function: Any) -> Any:
        """Reduce a function so that it sees its module's live globals, and shares its closure with its siblings."""
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            self._imports.require(function.__module__ or "builtins")
            return reduced
        make, (code, scope, name, defaults, closure), (state, slots), *rest = reduced
        if closure:
            closure = tuple(
                self._cells.setdefault(id(cell), (cell, empty))[1] for cell, empty in zip(function.__closure__, closure)
            )
        if live := self._live_scope(function.__globals__):
            scope = live
            slots = {**slots, "__globals__": {}}
        return (make, (code, scope, name, defaults, closure), (state, slots), *rest)

    def _live_scope(self, scope: dict[str, Any]) -> Call | None:
        """Return a call that fetches these globals in the next kernel, or None if they must be copied."""
        if scope is self._namespace():
            return Call(self._namespace)
        name = str(scope.get("__name__"))
        module = sys.modules.get(name)
        if getattr(module, "__dict__", None) is scope and "__file__" in scope and self._imports.can_import(name):
            return Call(vars, module)
        return None


class NanPickler(Pickler):
    """A slower pickler, after which `numpy.nan` and `math.nan` are still the same objects."""

    def __init__(self, file: Any, namespace: Callable[[], dict[str, Any]], imports: importable.ImportChecker) -> None:
        super().__init__(file, namespace, imports)
        self._nan_modules = sentinels.nan_modules()

    def persistent_id(self, value: object) -> str | None:
        return self._nan_modules.get(id(value))


def load_module_instance(module: types.ModuleType, name: str, kind: type) -> object:
    value = getattr(module, name)
    if type(value) is not kind:
        raise TypeError(f"{module.__name__}.{name} is no longer a {kind.__name__}")
    return value


def _is_a(kind: type, module: str, name: str) -> bool:
    """Return True if `kind` is a subclass of a library's class. The library is never imported for this."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def _is_stateless(value: object) -> bool:
    return type(value).__new__ is object.__new__ and getattr(value, "__dict__", None) == {}
