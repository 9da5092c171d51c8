"""Child sandboxes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .lifecycle import Status
from .messages import Addressed, Text
from .operation import Operation

Texts = Annotated[list[Text], Meta(max_length=1000)]


class Spawn(Addressed, kw_only=True):
    name: Text | None = None
    """Small letters, digits, hyphens and underscores; a number by default. The parent's name goes before it."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """What it is for."""
    image: Text | None = None
    """One that the spawn policy lists. The parent's by default."""
    memory: Text | None = None
    """Such as 512M. The most that a child may have by default."""
    cpus: float | None = None
    """The most that a child may have by default."""
    lifetime: Text | None = None
    """When it ends by itself: a time such as 5m. The most that a child may have by default."""
    workspace: Literal["none", "ro", "rw"] = "none"
    """What it gets of the parent's folder. With none, it has an empty one of its own."""
    allow_net: Texts | None = None
    """Only these of the parent's rules. An empty rule stands for none."""
    secrets: Texts | None = None
    """Only these of the parent's secrets. An empty name stands for none."""
    env: dict[str, str] = {}
    """Variables, besides the parent's."""


class RemainingBudget(Struct, kw_only=True):
    """What the spawn policy leaves for the whole family."""

    at_once: int
    in_all: int
    memory: int
    cpus: float
    depth: int
    """How many generations may follow this sandbox."""


class Children(Struct):
    children: list[Status]
    room: RemainingBudget | None
    """None if the profile has no spawn policy."""


SPAWN = Operation(
    "spawn", Spawn, Status, "Create a child sandbox, which ends with its parent.", guest=True, positional=("name",)
)
CHILDREN = Operation(
    "children", Addressed, Children, "List a sandbox's children, and the room for more.", guest=True, reads=True
)
