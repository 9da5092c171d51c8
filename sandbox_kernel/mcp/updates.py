"""Telling subscribers when a resource changes."""

import asyncio
import contextlib
from typing import Any

import mcp_types as types
import msgspec
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourcesListChanged, ResourceUpdated

from ..api import telemetry as insight
from ..api.messages import Event
from ..errors import SandboxError
from .agent import Agent
from .resources import EVENTS, SANDBOXES, as_protocol_errors, call_for

MAX_SUBSCRIPTIONS = 256
MAX_STREAMS = 16
_PAUSE = 0.1
"""Between rounds of notifications. A busy sandbox's events fold into one for each resource."""


class Updates:
    """One agent's. Older clients subscribe to each resource, and newer ones open a stream that names several."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._bus = InMemorySubscriptionBus()
        self._streams = ListenHandler(self._bus, max_subscriptions=MAX_STREAMS)
        self._subscribed: set[str] = set()
        self._subscriber: ServerSession | None = None
        self._changed: set[ResourceUpdated | ResourcesListChanged] = set()
        self._has_changes, self._is_following = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def subscribe(self, context: ServerRequestContext[Any, Any], uri: str) -> types.EmptyResult:
        with as_protocol_errors():
            call_for(uri)
            if len(self._subscribed | {uri}) > MAX_SUBSCRIPTIONS:
                raise SandboxError("too_many", f"There are {MAX_SUBSCRIPTIONS} subscriptions already.", "End some.")
        self._subscribed.add(uri)
        self._subscriber = context.session
        await self._start()
        return types.EmptyResult()

    async def unsubscribe(self, uri: str) -> types.EmptyResult:
        self._subscribed.discard(uri)
        return types.EmptyResult()

    async def listen(
        self, context: ServerRequestContext[Any, Any], params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        await self._start()
        return await self._streams(context, params)

    def close(self) -> None:
        self._streams.close()
        for task in self._tasks:
            task.cancel()

    async def _start(self) -> None:
        """Returns once no event can be missed."""
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._tell())]
        await self._is_following.wait()

    async def _follow(self) -> None:
        """A gateway that stops takes its sandboxes with it, which is a change too."""
        while True:
            with contextlib.suppress(SandboxError):
                await self._agent.session.invoke(insight.ALL_EVENTS, {}, self._on_event)
            self._is_following.set()
            self._note([SANDBOXES, EVENTS], is_list_changed=True)
            await asyncio.sleep(5)

    def _on_event(self, event: Event) -> None:
        if event.ready and self._is_following.is_set():  # again, and so some may have been missed
            self._note([SANDBOXES, EVENTS], is_list_changed=True)
        self._is_following.set()
        if event.item is None:
            return
        found = msgspec.convert(event.item, insight.SandboxEvent)
        is_default = found.sandbox == self._agent.default_id
        names = filter(None, (found.sandbox, found.name, found.kernel_id, "default" * is_default))
        own = [f"{SANDBOXES}/{name}{part}" for name in names for part in ("", "/events")]
        is_list_changed = found.kind in ("created", "deleted")
        self._note([EVENTS, *own, *[SANDBOXES] * is_list_changed], is_list_changed)

    def _note(self, uris: list[str], is_list_changed: bool) -> None:
        self._changed |= {*map(ResourceUpdated, uris), *[ResourcesListChanged()] * is_list_changed}
        self._has_changes.set()

    async def _tell(self) -> None:
        while await self._has_changes.wait():
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            for change in changed:
                await self._bus.publish(change)
                if self._subscriber and isinstance(change, ResourcesListChanged):
                    await self._subscriber.send_resource_list_changed()
                elif self._subscriber and isinstance(change, ResourceUpdated) and change.uri in self._subscribed:
                    await self._subscriber.send_resource_updated(change.uri)
            await asyncio.sleep(_PAUSE)
