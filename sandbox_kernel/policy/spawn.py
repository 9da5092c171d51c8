"""A profile's `spawn` table, and what it leaves for one more child. Readers raise ValueError for the user."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SandboxError, suggest
from ..text import format_size, quoted
from . import hosts, values
from .values import parse_duration

LEAST_MEMORY = 64 << 20
LEAST_CPUS = 0.01


@dataclass(frozen=True)
class SpawnPolicy:
    """The counts and the totals are for all the descendants of one sandbox together."""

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
    """Besides the parent's."""
    ports: tuple[int, ...] = ()
    """Those on which the family's members reach each other."""

    @property
    def all_memory(self) -> int:
        return self.total_memory or self.at_once * self.memory

    @property
    def all_cpus(self) -> float:
        return self.total_cpus or self.at_once * self.cpus


@dataclass(frozen=True)
class ChildSize:
    memory: int
    cpus: float


@dataclass(frozen=True)
class ChildRequest:
    """None is as much as a child may have."""

    memory: int | None = None
    cpus: float | None = None
    lifetime: float | None = None


@dataclass(frozen=True)
class Allocation:
    size: ChildSize
    lifetime: float
    notes: list[str]
    """One for each thing that it gets less of."""


class BudgetExceeded(SandboxError):
    def __init__(self, key: str, cause: str, remedy: str = "Destroy a child, or raise") -> None:
        hint = f"{remedy} `{key}` in the profile's `spawn` table in sandbox.toml."
        super().__init__("spawn_limit", f"No child can be spawned: {cause}.", hint)
        self.key = key


def allocate(
    policy: SpawnPolicy,
    ceiling: Mapping[str, float],
    wish: ChildRequest,
    held: Sequence[ChildSize],
    spawned: int,
    depth: int,
) -> Allocation:
    """`held` is what the family's children have, `spawned` how many it has had, and `depth` the new one's."""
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
        wanted = getattr(wish, key) or most
        if (given := min(wanted, most, left)) < wanted:
            why = "the most that a child may have" if given == most else "all that the family has left"
            notes.append(f"Clamped: {key} is {show(given)} and not {show(wanted)}, which is {why}.")
        return float(given)

    memory = int(clamp("memory", memory_left, lambda count: format_size(int(count))))
    cpus = clamp("cpus", cpus_left, "{:g}".format)
    return Allocation(ChildSize(memory, cpus), clamp("lifetime", math.inf, "{:g}s".format), notes)


def read_spawn(value: object) -> SpawnPolicy | None:
    """`true` is the defaults, and `false` takes an inherited table away."""
    if isinstance(value, bool):
        return SpawnPolicy() if value else None
    found: dict[str, Any] = {}
    for key, item in values.table(value).items():
        if key not in _READERS:
            raise ValueError(f"{quoted(key)} is not a key of a spawn policy. {suggest(key, _READERS)}")
        try:
            found[key] = _READERS[key](item)
        except ValueError as error:
            raise ValueError(f"in {key}, {error}") from None
    return SpawnPolicy(**found)


def child_name(text: str) -> str:
    """It becomes a part of a host name."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,29}", text):
        raise ValueError(
            f"{quoted(text)} is not a child's name: use up to 30 small letters, digits, hyphens and underscores, "
            "starting with a letter or a digit"
        )
    return text


def _ports(value: object) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > hosts.MAX_PEER_PORTS:
        raise ValueError(f"it must be a list of up to {hosts.MAX_PEER_PORTS} ports, as in [8000]")
    return tuple(dict.fromkeys(map(values.count(1, 65535), value)))


_READERS: Mapping[str, Callable[[object], object]] = {
    "at_once": values.count(1, 256),
    "in_all": values.count(1, 1_000_000),
    "depth": values.count(1, 4),
    "total_memory": values.size(least=LEAST_MEMORY),
    "total_cpus": values.cpus,
    "memory": values.size(least=LEAST_MEMORY),
    "cpus": values.cpus,
    "processes": values.count(64, 4_000_000),
    "disk": values.size(least=1 << 20),
    "lifetime": parse_duration,
    "images": values.many(values.image),
    "ports": _ports,
}
