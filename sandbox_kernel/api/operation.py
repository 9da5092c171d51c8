"""What an operation is.

A call is `POST /operations/NAME` with the request as JSON. The reply is JSON Lines: any number of
events, then `{"result": …}` or `{"error": {"reason", "message", "hint"}}`. Hanging up cancels the call.
Input follows the event `ready`, as records of `wire.records`, and is the last thing on its connection.
"""

import ast
import functools
import inspect
import itertools
import re
import sys
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import inspect as types

from ..errors import SandboxError
from ..text import printable
from . import messages as m
from .messages import PRIVATE_FIELDS

_KINDS = {types.StrType: "text", types.IntType: "integer", types.FloatType: "number", types.BoolType: "flag"}


@dataclass(frozen=True)
class FieldInfo:
    name: str
    kind: str
    """text, integer, number, flag, texts, pairs; or other, which cannot be typed."""
    required: bool
    default: Any
    choices: tuple[str, ...]
    is_host_path: bool
    is_spelled: bool
    """A path in which a byte that is not UTF-8 can be written, as `wire.filenames` says."""


_known: dict[type, list[FieldInfo]] = {}


def fields(request: type[msgspec.Struct]) -> list[FieldInfo]:
    """Those that a caller may give."""
    if request not in _known:
        found = types.type_info(request)
        assert isinstance(found, types.StructType)
        _known[request] = [_field(field) for field in found.fields if field.name not in PRIVATE_FIELDS]
    return _known[request]


def field_descriptions(struct: type[msgspec.Struct]) -> dict[str, str]:
    """Each field's docstring, which Python does not keep."""
    bases = (base for base in reversed(struct.__mro__) if base.__module__.startswith(__package__ or ""))
    return {name: text for base in bases for name, text in _docstrings(base.__module__)[base.__name__].items()}


def _field(field: types.Field) -> FieldInfo:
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
    return FieldInfo(field.name, kind, field.required, default, choices, "host_path" in marks, "spelled" in marks)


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


RequestT = TypeVar("RequestT", bound=m.Request)
ReplyT = TypeVar("ReplyT", bound=msgspec.Struct)

MAX_REQUEST_BYTES = 8 << 20
FACES = frozenset({"cli", "magic", "rest", "sdk", "mcp"})
PRIVATE: frozenset[str] = frozenset()
GROUPS = {
    "env": "Keep variables for a sandbox's commands and kernels.",
    "git": "Work with Git repositories in a sandbox.",
    "image": "Build images for sandboxes to run on.",
    "net": "Show and change what a running sandbox may reach.",
    "secrets": "Give a running sandbox keys that it can use but not read.",
    "snapshot": "Save a sandbox's packages, variables and files, and go back to them.",
    "volume": "Keep folders that any sandbox can be given.",
    "sync": "Keep a folder of a sandbox up to date with one of yours.",
}


@dataclass(frozen=True)
class Operation(Generic[RequestT, ReplyT]):
    name: str
    request: type[RequestT]
    reply: type[ReplyT]
    summary: str
    guest: bool = False
    """Whether code in a sandbox may call it, on that sandbox."""
    agent: bool = False
    """Whether an AI agent may, on the sandboxes that it has. It may also do all that a guest may."""
    reads: bool = False
    """Whether it changes nothing, and so is a GET."""
    faces: frozenset[str] = FACES
    """Where it is offered. MCP has only those that an agent may call."""
    positional: tuple[str, ...] = ()
    """The fields that are typed with no option's name, after the sandbox."""
    text: str | None = None
    """A field that takes the rest of a magic's line or its cell, and on the command line standard input."""

    @property
    def words(self) -> tuple[str, ...]:
        """As it is typed."""
        group, _, rest = self.name.partition("-")
        return (group, rest) if group in GROUPS else (self.name,)

    def decode(self, body: bytes) -> RequestT:
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large()
        try:
            return msgspec.json.decode(body or b"{}", type=self.request)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise self.refusal(error) from None

    def refusal(self, error: Exception) -> SandboxError:
        keys = ", ".join(name for name in self.request.__struct_fields__ if name not in m.PRIVATE_FIELDS)
        wrong = re.fullmatch(r"Invalid enum value .* - at `\$\.(\w+).*", str(error), re.DOTALL)
        choices = next((field.choices for field in fields(self.request) if wrong and field.name == wrong[1]), ())
        return SandboxError(
            "bad_request",
            f"The request for '{self.name}' is wrong: {printable(str(error), 300)}.",
            f"Choose from: {', '.join(choices)}." if choices else f"Its arguments are: {keys or 'none'}.",
        )


def too_large() -> SandboxError:
    return SandboxError("too_large", "The request is larger than 8 MiB.", "Put large input in a workspace file.")


OUTSIDE_NOTEBOOKS = frozenset({"cli", "rest", "sdk"})
