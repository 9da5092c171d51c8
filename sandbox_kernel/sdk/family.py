"""Methods for child sandboxes."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self, TypedDict, Unpack

from ..api import children as f
from .base import AsyncBase, Base, blocking, run_blocking


class SpawnOptions(TypedDict, total=False):
    title: str
    image: str | None
    memory: str | None
    cpus: float | None
    lifetime: str | None
    workspace: Literal["none", "ro", "rw"]
    allow_net: Sequence[str] | None
    secrets: Sequence[str] | None
    env: Mapping[str, str]


class AsyncFamily(AsyncBase):
    async def spawn(self, name: str | None = None, **options: Unpack[SpawnOptions]) -> Self:
        """A child, under the profile's spawn policy. The notes of its status say what was clamped."""
        return await self._obtain(f.SPAWN, {"sandbox": self.id, "name": name, **options})

    async def children(self) -> f.Children:
        """Its children, and the room for more."""
        return await self._call(f.CHILDREN)


class Family(Base):
    def spawn(self, name: str | None = None, **options: Unpack[SpawnOptions]) -> Self:
        """A child, under the profile's spawn policy. The notes of its status say what was clamped."""
        return type(self)(run_blocking(self._inner.spawn(name, **options)))

    children = blocking(AsyncFamily.children)
