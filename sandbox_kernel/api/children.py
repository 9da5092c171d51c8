"""The operations on child sandboxes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .lifecycle import Status
from .messages import Addressed, Text
from .operation import Operation

Texts = Annotated[list[Text], Meta(max_length=1000)]


class Spawn(Addressed, kw_only=True):
    name: Text | None = None
    """The child's name, of lowercase letters, digits, hyphens and underscores. The default is a number. The parent's
    name is put before it."""
    title: Annotated[str, Meta(max_length=200)] = ""
    """A short description of what the child is for."""
    image: Text | None = None
    """One of the images that the spawn policy lists. The default is the parent's image."""
    memory: Text | None = None
    """The memory limit, such as 512M. The default is the most that a child may have."""
    cpus: float | None = None
    """The CPU limit, in cores. The default is the most that a child may have."""
    lifetime: Text | None = None
    """How long the child lives, such as 5m. The default is the longest that a child may live."""
    workspace: Literal["none", "ro", "rw"] = "none"
    """The child's access to the parent's workspace. With `none`, it gets an empty workspace of its own."""
    allow_net: Texts | None = None
    """Give the child only these of the parent's network rules. One empty rule means no network."""
    secrets: Texts | None = None
    """Give the child only these of the parent's secrets. One empty name means no secrets."""
    env: dict[str, str] = {}
    """Environment variables to add to the parent's."""


class RemainingBudget(Struct, kw_only=True):
    """What is left of the spawn policy's limits, for all descendants together."""

    at_once: int
    in_all: int
    memory: int
    cpus: float
    depth: int
    """How many more generations may follow this sandbox."""


class Children(Struct):
    children: list[Status]
    room: RemainingBudget | None
    """The remaining budget, or None if the profile has no spawn policy."""


SPAWN = Operation(
    "spawn", Spawn, Status, "Create a child sandbox, which ends with its parent.", guest=True, positional=("name",)
)
CHILDREN = Operation(
    "children", Addressed, Children, "List a sandbox's children, and the budget left for more.", guest=True, reads=True
)
