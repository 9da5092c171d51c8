"""Pickling the notebook's own classes, enums and instances. Loading them does not run their constructors again."""

from __future__ import annotations

import contextlib
import copyreg
import enum
import pickle
import types
from typing import Any

PROTOCOL = 5
_TYPE_VARIABLES = ("ParamSpec", "TypeVarTuple")
_HOOKS = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


def is_from_notebook(kind: type) -> bool:
    return getattr(kind, "__module__", None) == "__main__"


def reduce_class(kind: type, reduced: Any) -> Any:
    """Amend what cloudpickle makes of a class: it loses `__slots__`, and runs hooks on a class that is still empty."""
    _, (metaclass, name, bases, body, *_), (attributes, _), *rest = reduced
    body = {**body, "__qualname__": kind.__qualname__}
    if "__slots__" in vars(kind):
        body["__slots__"] = vars(kind)["__slots__"]
    if metaclass is type and "__orig_bases__" in vars(kind):  # `NamedTuple` is among those, and is no real base
        body["__orig_bases__"] = bases
        bases = kind.__bases__
    return (load_class, (metaclass, name, bases, body), (attributes, {}), *rest)


def load_class(metaclass: Any, name: str, bases: Any, body: dict[str, Any]) -> Any:
    """Make an empty class. What the notebook's metaclass or `__init_subclass__` did is among the saved attributes."""
    resolved = types.resolve_bases(bases)
    library = next(base for base in metaclass.__mro__ if issubclass(base, type) and not is_from_notebook(base))
    namespace = library.__prepare__(name, resolved)
    namespace.update(body)
    if resolved is not bases:
        namespace["__orig_bases__"] = bases
    with contextlib.ExitStack() as stack:
        for base in {ancestor for parent in resolved for ancestor in parent.__mro__ if is_from_notebook(ancestor)}:
            if hook := vars(base).get("__init_subclass__"):
                type.__delattr__(base, "__init_subclass__")
                stack.callback(type.__setattr__, base, "__init_subclass__", hook)
        kind = library.__new__(metaclass, name, resolved, namespace)
        library.__init__(kind, name, resolved, namespace)
    return kind


def is_notebook_enum(kind: type) -> bool:
    return issubclass(kind, enum.Enum) and is_from_notebook(kind)


def reduce_enum(kind: Any) -> Any:
    """Reduce an enum with its members. cloudpickle would rebuild those from values, and lose aliases and attributes."""
    body = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    attributes = {name: value for name, value in vars(kind).items() if name not in ("__dict__", "__weakref__")}
    attributes.pop("_abc_impl", None)
    return load_class, (type(kind), kind.__name__, kind.__bases__, body), attributes, None, None, load_enum_attributes


def load_enum_attributes(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        type.__setattr__(kind, name, value)


def reduce_member(member: Any) -> Any:
    mixin = member._member_type_
    if hasattr(mixin, "__getnewargs__"):
        arguments = mixin.__getnewargs__(member)
    else:
        arguments = () if mixin.__reduce__ is object.__reduce__ else mixin.__reduce__(member)[1]
    return load_member, (type(member), mixin, arguments, member._name_), vars(member), None, None, load_attributes


def load_member(kind: type, mixin: Any, arguments: Any, name: str) -> Any:
    member = load_allocated(kind, mixin, arguments)
    vars(member)["_name_"] = name  # its hash, which a set may need before the other attributes have come
    return member


def load_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def pickling_base(kind: Any) -> Any:
    """Return the class from which a notebook's class inherits its way of pickling. That may be the class itself."""
    while is_from_notebook(kind) and all(_inherits(kind, hook) for hook in _HOOKS):
        kind = kind.__base__
    return kind


def _inherits(kind: type, hook: str) -> bool:
    return getattr(kind, hook, None) is getattr(kind.__base__, hook, None)


def has_own_reduce(kind: Any) -> bool:
    return kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__


def reduce_instance(value: Any, base: Any) -> Any:
    """Pickle an object as it asks, unless that could not be loaded.

    An exception, an OrderedDict and others ask for their class to be called with arguments that suit `base`, and not
    a subclass with a constructor of its own.
    """
    reduced = value.__reduce_ex__(PROTOCOL)
    kind = type(value)
    if isinstance(reduced, str):
        is_lost = kind.__name__ in _TYPE_VARIABLES or getattr(value, "__module__", None) == "__main__"
        return _reduce_named(value) if is_lost else reduced
    make, arguments, *rest = reduced
    state = rest.pop(0) if rest else None
    if base is kind or isinstance(value, enum.Enum):
        return reduced
    if make is kind:
        if state is None and not hasattr(value, "__setstate__"):
            state = getattr(value, "__dict__", None) or None
        return (load_constructed, (kind, base, arguments), state, *rest)
    if make is copyreg.__newobj__:  # type: ignore[attr-defined]
        return (load_allocated, (kind, base, arguments[1:]), state, *rest)
    return reduced


def load_allocated(kind: type, base: Any, arguments: Any) -> Any:
    """Create an instance of `kind` with the `__new__` of `base`, and run no `__init__`."""
    return object.__new__(kind) if base.__new__ is object.__new__ else base.__new__(kind, *arguments)


def load_constructed(kind: type, base: Any, arguments: Any) -> Any:
    """Create an instance of `kind` with the `__new__` and `__init__` of `base`."""
    value = load_allocated(kind, base, arguments)
    if base.__init__ is not object.__init__:
        base.__init__(value, *arguments)
    return value


def _reduce_named(value: Any) -> Any:
    """Reduce an object that asks to be looked up by name in the notebook, where the next kernel has nothing yet."""
    kind: Any = type(value)
    if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):
        return load_allocated, (kind, object, ()), vars(value), None, None, load_attributes
    if kind.__name__ == "TypeAliasType":
        return load_type_alias, (kind, value.__name__, value.__value__, value.__type_params__)
    if kind.__name__ in _TYPE_VARIABLES:
        return kind, (value.__name__,)
    raise pickle.PicklingError(f"it is, or holds, a {kind.__name__}, which can only be pickled by its name")


def load_type_alias(kind: Any, name: str, value: object, parameters: Any) -> Any:
    return kind(name, value, type_params=parameters)
