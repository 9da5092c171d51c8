"""A profile's `spawn` table, and the decision on what one more child sandbox may have."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SandboxError
from ..text import format_size, quoted
from . import hosts, values
from .values import Key, Keys

LEAST_MEMORY = 64 << 20
LEAST_CPUS = 0.01


@dataclass(frozen=True)
class SpawnPolicy:
    """The values of a `spawn` table. `KEYS` describes each.

    The counts and the totals cover a whole family: all the descendants of one sandbox.
    """

    at_once: int = 4
    in_all: int = 100
    depth: int = 1
    total_memory: int | None = None
    total_cpus: float | None = None
    memory: int = 1 << 30
    cpus: float = 1.0
    processes: int | None = None
    disk: int | None = None
    lifetime: float = 3600.0
    images: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()

    @property
    def all_memory(self) -> int:
        return self.total_memory or self.at_once * self.memory

    @property
    def all_cpus(self) -> float:
        return self.total_cpus or self.at_once * self.cpus


@dataclass(frozen=True)
class ChildSize:
    """The limits of one child that count against its family's totals."""

    memory: int
    cpus: float


@dataclass(frozen=True)
class ChildRequest:
    """What a new child asks for. None asks for the most that a child may have."""

    memory: int | None = None
    cpus: float | None = None
    lifetime: float | None = None


@dataclass(frozen=True)
class Allocation:
    """What a new child gets."""

    size: ChildSize
    lifetime: float
    notes: list[str]
    """One note for each resource of which the child gets less than it asked for."""


class BudgetExceeded(SandboxError):
    """The refusal of a child. `key` names the setting that is in the way."""

    def __init__(self, key: str, cause: str, remedy: str = "Destroy a child, or raise") -> None:
        hint = f"{remedy} `{key}` in the profile's `spawn` table in sandbox.toml."
        super().__init__("spawn_limit", f"No child can be spawned: {cause}.", hint)
        self.key = key


def allocate(
    policy: SpawnPolicy,
    ceiling: Mapping[str, float],
    request: ChildRequest,
    held: Sequence[ChildSize],
    spawned: int,
    depth: int,
) -> Allocation:
    """Decide what a new child gets, or raise BudgetExceeded.

    `held` has the sizes of the family's living children, `spawned` is how many children the family has ever had, and
    `depth` is the new child's generation.
    """
    if depth > policy.depth:
        raise BudgetExceeded("depth", f"a family may be {policy.depth} deep", "Spawn it from the parent, or raise")
    if spawned >= policy.in_all:
        raise BudgetExceeded("in_all", f"this family has had all its {policy.in_all}", "Start a new sandbox, or raise")
    if len(held) >= policy.at_once:
        raise BudgetExceeded("at_once", f"this family may have {policy.at_once} at once")
    memory_left = policy.all_memory - sum(size.memory for size in held)
    cpus_left = round(policy.all_cpus - sum(size.cpus for size in held), 6)
    if memory_left < LEAST_MEMORY:
        raise BudgetExceeded(
            "total_memory", f"this family's children have their {format_size(policy.all_memory)} of memory"
        )
    if cpus_left < LEAST_CPUS:
        raise BudgetExceeded("total_cpus", f"this family's children have their {policy.all_cpus:g} CPUs")
    notes = []

    def clamp(key: str, left: float, show: Callable[[float], str]) -> float:
        most = min(getattr(policy, key), ceiling.get(key, math.inf))
        requested = getattr(request, key) or most
        granted = min(requested, most, left)
        if granted < requested:
            why = "the most that a child may have" if granted == most else "all that the family has left"
            notes.append(f"Clamped: {key} is {show(granted)} and not {show(requested)}, which is {why}.")
        return float(granted)

    memory = int(clamp("memory", memory_left, lambda count: format_size(int(count))))
    cpus = clamp("cpus", cpus_left, "{:g}".format)
    return Allocation(ChildSize(memory, cpus), clamp("lifetime", math.inf, "{:g}s".format), notes)


def read_spawn(value: object) -> SpawnPolicy | None:
    """Read a `spawn` table. `true` means the defaults, and `false` removes an inherited table."""
    if isinstance(value, bool):
        return SpawnPolicy() if value else None
    keys: dict[str, Any] = {}
    for key, item in values.table_with_keys(value, KEYS, "a spawn policy").items():
        try:
            keys[key] = KEYS[key](item)
        except ValueError as error:
            raise ValueError(f"in {key}, {error}") from None
    return SpawnPolicy(**keys)


def child_name(text: str) -> str:
    """Read a child's name, which must be valid as a label of a host name."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,29}", text):
        raise ValueError(
            f"{quoted(text)} is not a child's name: use up to 30 lowercase letters, digits, hyphens and underscores, "
            "starting with a letter or a digit"
        )
    return text


def _ports(value: object) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > hosts.MAX_PEER_PORTS:
        raise ValueError(f"it must be a list of up to {hosts.MAX_PEER_PORTS} ports, as in [8000]")
    return tuple(dict.fromkeys(map(values.count(1, 65535), value)))


KEYS: Keys = {
    "at_once": Key.count(1, 256, "`4`", "How many children the family may have at one time."),
    "in_all": Key.count(
        1, 1_000_000, "`100`", "How many children the family may ever have. One that failed to start does not count."
    ),
    "depth": Key.count(1, 4, "`1`", "How many generations there may be. With 2, children may spawn too."),
    "total_memory": Key.size(
        LEAST_MEMORY, "`at_once` times `memory`", "The most that the children's memory limits may add up to."
    ),
    "total_cpus": Key.cpus("`at_once` times `cpus`", "The most that the children's CPU limits may add up to."),
    "memory": Key.size(LEAST_MEMORY, '`"1GiB"`', "Each child's memory limit, unless it asks for less."),
    "cpus": Key.cpus("`1`", "Each child's CPU limit, unless it asks for less."),
    "processes": Key.count(64, 4_000_000, "the profile's", "Each child's limit on processes and threads."),
    "disk": Key.size(1 << 20, "the profile's", "How much each child may add to the disk."),
    "lifetime": Key.time('`"1h"`', "The longest that a child may live, even with `extend`."),
    "images": Key(
        values.many(values.image), "list of images", "`[]`", "The images that a child may use, besides its parent's."
    ),
    "ports": Key(
        _ports,
        f"list of up to {hosts.MAX_PEER_PORTS} ports",
        "`[]`",
        "The ports on which every member of the family may reach every other.",
    ),
}
