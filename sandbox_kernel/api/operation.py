"""The declaration of an operation, from which every face is generated.

An operation is one thing that a caller can ask of the gateway. It has a request (a subclass of `Request`, or of
`Addressed` if it is about one sandbox), a reply (any msgspec `Struct`) and a module-level `Operation`, which
`operations.py` finds. `policy.access.authorize` checks `guest` and `agent` before any handler runs. CONTRIBUTING.md has
the steps for adding one.

On the gateway's socket, a call is `POST /operations/NAME` with the request as JSON. The reply is JSON Lines: any
number of events, then `{"result": …}` or `{"error": {"reason", "message", "hint"}}`. Disconnecting cancels the call.
A caller sends input after the event `ready`, as records of `wire.records`. The connection then serves no other call.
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
from ..text import printable, quoted
from .messages import PRIVATE_FIELDS, Request

RequestT = TypeVar("RequestT", bound=Request)
ReplyT = TypeVar("ReplyT", bound=msgspec.Struct)

MAX_REQUEST_BYTES = 8 << 20

FACES = frozenset({"cli", "magic", "rest", "sdk", "mcp"})
"""The interfaces through which people and programs call operations."""
OUTSIDE_NOTEBOOKS = frozenset({"cli", "rest", "sdk"})
"""The `faces` of an operation that has neither a magic nor an MCP tool."""
PRIVATE: frozenset[str] = frozenset()
"""The `faces` of an operation that only our own clients call."""

GROUPS = {
    "env": "Set environment variables for a sandbox's commands and kernels.",
    "git": "Work with Git repositories in a sandbox.",
    "image": "Build images for sandboxes to run on.",
    "net": "Show and change what a running sandbox may reach.",
    "secrets": "Give a running sandbox keys that it can use but not read.",
    "snapshot": "Save a sandbox's packages, variables and files, and go back to them.",
    "volume": "Keep folders that any sandbox can be given.",
    "sync": "Keep a folder in a sandbox up to date with one of yours.",
}
"""The help for each group of subcommands. An operation named `net-allow` is typed as `net allow`."""

_SCALAR_KINDS = {types.StrType: "text", types.IntType: "integer", types.FloatType: "number", types.BoolType: "flag"}


@dataclass(frozen=True)
class Operation(Generic[RequestT, ReplyT]):
    """One operation: its messages, who may call it, and how it is typed."""

    name: str
    """The public name, in lowercase words joined by hyphens."""
    request: type[RequestT]
    reply: type[ReplyT]
    summary: str
    """One short imperative sentence, which users read."""
    guest: bool = False
    """True if code in a sandbox may call it, on that sandbox or its children."""
    agent: bool = False
    """True if an MCP client may call it, on the sandboxes that it has. It may also call whatever a guest may."""
    reads: bool = False
    """True if the operation changes nothing. Its REST route is then a GET."""
    faces: frozenset[str] = FACES
    """The faces that offer the operation."""
    positional: tuple[str, ...] = ()
    """The fields that are typed as arguments after the sandbox. The other fields become options."""
    text: str | None = None
    """The field that takes the rest of the line, a magic's cell, or the command line's standard input."""

    @property
    def words(self) -> tuple[str, ...]:
        """The name as the user types it, such as ("net", "allow")."""
        group, _, rest = self.name.partition("-")
        return (group, rest) if group in GROUPS else (self.name,)

    def decode(self, body: bytes) -> RequestT:
        """Parse and validate a request's JSON. Raise SandboxError if it is too large or wrong."""
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large()
        try:
            return msgspec.json.decode(body or b"{}", type=self.request)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise self.refusal(error) from None

    def refusal(self, error: Exception) -> SandboxError:
        """Turn a validation error into one that lists the valid choices or arguments."""
        if isinstance(error, UnicodeEncodeError):
            # Only a path is quoted, since any other value may be a secret.
            what = f"The path {quoted(error.object)}" if error.object.startswith("/") else "An argument or variable"
            return SandboxError("bad_request", f"{what} is not valid UTF-8.", "Rename it or leave it out.")
        public = {field.name: field for field in fields(self.request)}
        hint = f"Its arguments are: {', '.join(public) or 'none'}."
        bad_choice = re.fullmatch(r"Invalid enum value .* - at `\$\.(\w+).*", str(error), re.DOTALL)
        field = public.get(bad_choice[1]) if bad_choice else None
        if field and field.choices:
            hint = f"Choose from: {', '.join(field.choices)}."
        message = f"The request for '{self.name}' is wrong: {printable(_in_plain_words(str(error)), 300)}."
        return SandboxError("bad_request", message, hint)

    def unknown_field(self, name: str) -> SandboxError:
        """Make the error for a field that a face does not offer, in the gateway's own words."""
        return self.refusal(ValueError(f"Object contains unknown field `{name}`"))


_TYPE_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
_PHRASES = {
    "Expected ": "must be ",
    "Object missing required ": "lacks the required ",
    "Object contains unknown ": "has the unknown ",
    "Invalid enum value ": "cannot be ",
}


def _in_plain_words(problem: str) -> str:
    """Reword msgspec's "Expected `int`, got `str` - at `$.limit`" as "`limit` must be a whole number, not text"."""
    located = re.fullmatch(r"(.*) - at `\$\.([^`]*)`", problem, re.DOTALL)
    problem, subject = (located[1], f"`{located[2]}`") if located else (problem, "it")
    if subject.endswith("[...]`"):
        subject = f"each value of {subject.removesuffix('[...]`')}`"
    if problem.startswith("Expected "):
        problem = re.sub(r"`([a-z |]+)`", _name_types, problem).replace(", got ", ", not ")
    for start, phrase in _PHRASES.items():
        if problem.startswith(start):
            return f"{subject} {phrase}{problem.removeprefix(start)}"
    return problem


def _name_types(union: re.Match[str]) -> str:
    return " or ".join(_TYPE_NAMES.get(name, name) for name in union[1].split(" | "))


def too_large() -> SandboxError:
    return SandboxError("too_large", "The request is larger than 8 MiB.", "Put large input in a workspace file.")


@dataclass(frozen=True)
class FieldInfo:
    """A request's field as plain data, from which the faces make their options and schemas."""

    name: str
    kind: str
    """One of text, integer, number, flag, texts and pairs; or other, for a value that cannot be typed as text."""
    required: bool
    default: Any
    choices: tuple[str, ...]
    is_host_path: bool
    is_spelled: bool
    """True for a path in which a byte that is not UTF-8 is escaped. See `wire.filenames`."""


_fields_by_request: dict[type, list[FieldInfo]] = {}


def fields(request: type[msgspec.Struct]) -> list[FieldInfo]:
    """List the fields of a request that a caller may give."""
    if request not in _fields_by_request:
        struct = types.type_info(request)
        assert isinstance(struct, types.StructType)
        _fields_by_request[request] = [_field_info(each) for each in struct.fields if each.name not in PRIVATE_FIELDS]
    return _fields_by_request[request]


def field_descriptions(struct: type[msgspec.Struct]) -> dict[str, str]:
    """Return the docstring of each field of a message that has one, including inherited fields."""
    descriptions: dict[str, str] = {}
    for base in reversed(struct.__mro__):
        if base.__module__.startswith(__package__ or ""):
            descriptions |= _field_docstrings(base.__module__)[base.__name__]
    return descriptions


def _field_info(field: types.Field) -> FieldInfo:
    alternatives = field.type.types if isinstance(field.type, types.UnionType) else (field.type,)
    marks = {mark for each in alternatives if isinstance(each, types.Metadata) for mark in each.extra or ()}
    plain = [_without_metadata(each) for each in alternatives if not isinstance(each, types.NoneType)]
    # A field that takes text among other types, such as a timeout, is typed as text.
    kind, choices = _kind_and_choices(next((each for each in plain if isinstance(each, types.StrType)), plain[0]))
    default = None if field.default is msgspec.NODEFAULT else field.default
    return FieldInfo(field.name, kind, field.required, default, choices, "host_path" in marks, "spelled" in marks)


def _kind_and_choices(field_type: types.Type) -> tuple[str, tuple[str, ...]]:
    if isinstance(field_type, types.LiteralType):
        return "text", tuple(map(str, field_type.values))
    if isinstance(field_type, types.ListType):
        item_kind, choices = _kind_and_choices(_without_metadata(field_type.item_type))
        if item_kind == "text":
            return "texts", choices
    if isinstance(field_type, types.DictType) and isinstance(_without_metadata(field_type.value_type), types.StrType):
        return "pairs", ()
    return _SCALAR_KINDS.get(type(field_type), "other"), ()


def _without_metadata(field_type: types.Type) -> types.Type:
    return field_type.type if isinstance(field_type, types.Metadata) else field_type


@functools.cache
def _field_docstrings(module: str) -> dict[str, dict[str, str]]:
    """Read the docstrings of a module's fields from its source, by class and field. Python does not keep them."""
    classes: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            classes[node.name] = {}
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        classes[node.name][name] = " ".join(text.split())
    return classes
