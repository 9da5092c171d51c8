"""A request's fields as plain data, from which the faces make their options, schemas and help."""

import ast
import functools
import inspect
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect as types

from .messages import PRIVATE_FIELDS

_KINDS = {types.StrType: "text", types.IntType: "integer", types.FloatType: "number", types.BoolType: "flag"}


@dataclass(frozen=True)
class Field:
    name: str
    kind: str
    """text, integer, number, flag, texts, pairs; or other, which cannot be typed."""
    required: bool
    default: Any
    choices: tuple[str, ...]
    is_host_path: bool
    is_spelled: bool
    """A path in which a byte that is not UTF-8 can be written, as `wire.names` says."""


_known: dict[type, list[Field]] = {}


def fields(request: type[msgspec.Struct]) -> list[Field]:
    """Those that a caller may give."""
    if request not in _known:
        found = types.type_info(request)
        assert isinstance(found, types.StructType)
        _known[request] = [_field(field) for field in found.fields if field.name not in PRIVATE_FIELDS]
    return _known[request]


def explanations(struct: type[msgspec.Struct]) -> dict[str, str]:
    """Each field's docstring, which Python does not keep."""
    bases = (base for base in reversed(struct.__mro__) if base.__module__.startswith(__package__ or ""))
    return {name: text for base in bases for name, text in _docstrings(base.__module__)[base.__name__].items()}


def _field(field: types.Field) -> Field:
    forms = field.type.types if isinstance(field.type, types.UnionType) else (field.type,)
    marks = {mark for form in forms if isinstance(form, types.Metadata) for mark in form.extra or ()}
    bare = [_bare(form) for form in forms if not isinstance(form, types.NoneType)]
    form = next((form for form in bare if isinstance(form, types.StrType)), bare[0])
    kind, choices = _KINDS.get(type(form), "other"), tuple(map(str, getattr(form, "values", ())))
    if choices:
        kind = "text"
    elif isinstance(form, types.ListType) and isinstance(_bare(form.item_type), types.StrType | types.LiteralType):
        kind, choices = "texts", tuple(map(str, getattr(_bare(form.item_type), "values", ())))
    elif isinstance(form, types.DictType) and isinstance(_bare(form.value_type), types.StrType):
        kind = "pairs"
    default = None if field.default is msgspec.NODEFAULT else field.default
    return Field(field.name, kind, field.required, default, choices, "host_path" in marks, "spelled" in marks)


def _bare(form: types.Type) -> types.Type:
    return form.type if isinstance(form, types.Metadata) else form


@functools.cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    classes = (
        node for node in ast.parse(inspect.getsource(sys.modules[module])).body if isinstance(node, ast.ClassDef)
    )
    return {
        node.name: {
            ast.unparse(field.target): " ".join(str(after.value.value).split())
            for field, after in itertools.pairwise(node.body)
            if isinstance(field, ast.AnnAssign)
            and isinstance(after, ast.Expr)
            and isinstance(after.value, ast.Constant)
        }
        for node in classes
    }
