"""SDK methods for resource use, health and events."""

from collections.abc import Callable, Sequence

import msgspec

from ..api import telemetry as t
from ..api.messages import Event
from .base import AsyncBase, Base, Timeout, blocking, blocking_static, call_once


class AsyncTelemetry(AsyncBase):
    async def stats(self) -> t.Stats:
        """Return the sandbox's use of CPU, memory, processes, disk and network, its limits and its uptime."""
        return await self._call(t.STATS)

    async def health(self) -> t.Health:
        """Check that the sandbox answers. Return `ok`, and `warnings` that each name a fix."""
        return await self._call(t.HEALTH)

    async def events(
        self,
        *,
        limit: int = 50,
        since: str | None = None,
        after: int | None = None,
        kind: t.Kind | Sequence[t.Kind] = (),
        follow: bool = False,
        timeout: Timeout = None,
        on_event: Callable[[t.SandboxEvent], object] | None = None,
    ) -> list[t.SandboxEvent]:
        """Return the sandbox's latest events, oldest first.

        - `limit`: how many to return.
        - `since`: only events from this long ago (`"10m"`) or from this date (`"2030-01-31T09:00"`, in UTC unless it
          has an offset).
        - `after`: only events after the one with this id.
        - `kind`: only events of this kind, or of these kinds.
        - `follow`: with `on_event`, go on until the sandbox ends or `timeout` passes. Without it, wait until there is
          at least one event.
        - `timeout`: how long to follow: seconds, a time such as `"5m"`, or `None` for no limit.
        - `on_event`: called with each event.
        """

        def listen(event: Event) -> None:
            if on_event and event.item is not None:
                on_event(msgspec.convert(event.item, t.SandboxEvent))

        kinds = [kind] if isinstance(kind, str) else kind
        fields = {"limit": limit, "since": since, "after": after, "kind": kinds, "follow": follow, "timeout": timeout}
        reply = await self._call(t.EVENTS, listen, stream=bool(on_event), **fields)
        if on_event:
            for event in reply.events:
                on_event(event)
        return reply.events

    @staticmethod
    async def usage(name: str | None = None, *, limit: int = 50) -> t.Usage:
        """Return what your sandboxes have used, ended ones included, and what is left of the quotas.

        - `name`: only the sandboxes with this name, id or kernel id.
        - `limit`: list only this many of the latest sandboxes.
        """
        return await call_once(t.USAGE, name=name, limit=limit)

    @staticmethod
    async def info(profile: str = "default") -> t.Info:
        """Return the version, the engines, the regions, the pool's state and the limits of `profile`."""
        return await call_once(t.INFO, profile=profile)


class Telemetry(Base):
    stats = blocking(AsyncTelemetry.stats)
    health = blocking(AsyncTelemetry.health)
    events = blocking(AsyncTelemetry.events)
    usage = blocking_static(AsyncTelemetry.usage)
    info = blocking_static(AsyncTelemetry.info)
