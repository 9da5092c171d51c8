"""Methods for seeing into sandboxes."""

from collections.abc import Callable, Sequence

import msgspec

from ..api import telemetry as i
from ..api.messages import Event
from .base import AsyncBase, Base, blocking, blocking_static, call_once


class AsyncInsight(AsyncBase):
    async def stats(self) -> i.Stats:
        """Its CPU, memory, processes, disk, traffic and uptime."""
        return await self._call(i.STATS)

    async def health(self) -> i.Health:
        """Whether it answers, and warnings that name their fixes."""
        return await self._call(i.HEALTH)

    async def events(
        self,
        *,
        limit: int = 50,
        since: str | None = None,
        after: int | None = None,
        kind: i.Kind | Sequence[i.Kind] = (),
        follow: bool = False,
        timeout: float | str | None = None,
        on_event: Callable[[i.SandboxEvent], object] | None = None,
    ) -> list[i.SandboxEvent]:
        """Its latest events, oldest first.

        With `follow`, `on_event` gets those and then each new one, until the sandbox ends or the timeout passes.
        With `follow` and no callback, it returns as soon as there is any.
        """

        def listen(event: Event) -> None:
            if on_event and event.item is not None:
                on_event(msgspec.convert(event.item, i.SandboxEvent))

        kinds = [kind] if isinstance(kind, str) else kind
        fields = {"limit": limit, "since": since, "after": after, "kind": kinds, "follow": follow, "timeout": timeout}
        found = await self._call(i.EVENTS, listen, stream=bool(on_event), **fields)
        for event in found.events if on_event else ():
            listen(Event(item=msgspec.to_builtins(event)))
        return found.events

    @staticmethod
    async def usage(name: str | None = None, *, limit: int = 50) -> i.Usage:
        """What all your sandboxes have used, or those with this name or id, and what is left of the quotas."""
        return await call_once(i.USAGE, name=name, limit=limit)

    @staticmethod
    async def info(profile: str = "default") -> i.Info:
        """The version, engines, regions, limits and pool."""
        return await call_once(i.INFO, profile=profile)


class Insight(Base):
    stats = blocking(AsyncInsight.stats)
    health = blocking(AsyncInsight.health)
    events = blocking(AsyncInsight.events)
    usage = staticmethod(blocking_static(AsyncInsight.usage))
    info = staticmethod(blocking_static(AsyncInsight.info))
