"""What an operation is.

A call is `POST /operations/NAME` with the request as JSON. The reply is JSON Lines: any number of
events, then `{"result": …}` or `{"error": {"reason", "message", "hint"}}`. Hanging up cancels the call.
Input follows the event `ready`, as records of `wire.records`, and is the last thing on its connection.
"""

import re
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from ..errors import SandboxError
from ..text import printable
from . import messages as m
from .fields import fields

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
