"""The MCP resources under sandbox://, and notifying subscribers when they change."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import mcp_types as types
import msgspec
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourcesListChanged, ResourceUpdated
from mcp.shared.exceptions import MCPError

from ..api import telemetry
from ..api.lifecycle import LIST, STATUS
from ..api.messages import Event
from ..api.operation import Operation
from ..errors import SandboxError
from ..text import printable, quoted
from . import results
from .mcp_client import McpClient

SANDBOXES = "sandbox://sandboxes"
EVENTS = "sandbox://events"
_JSON = "application/json"
_URI = re.compile(
    r"sandbox://(?:sandboxes|sandboxes/(?P<one>[^/?]+)|(?:sandboxes/(?P<of>[^/?]+)/)?events(?:\?after=(?P<after>\d{1,15}))?)"
)
_PAGE = 50

MAX_SUBSCRIPTIONS = 256
MAX_STREAMS = 16
_NOTIFY_SECONDS = 0.1
"""The pause between rounds of notifications. Events in that time become one notification for each resource."""


async def listing(client: McpClient) -> types.ListResourcesResult:
    with as_protocol_errors():
        sandboxes = (await client.invoke(LIST, {})).sandboxes
    found = [
        (SANDBOXES, "sandboxes", "The sandboxes that you can use."),
        (EVENTS, "events", f"The latest {_PAGE} events of all your sandboxes."),
        *(
            (f"{SANDBOXES}/{sandbox.name}", sandbox.name, printable(f"Its status. {sandbox.title}".strip()))
            for sandbox in sandboxes
        ),
    ]
    return types.ListResourcesResult(
        resources=[types.Resource(uri=uri, name=name, description=text, mime_type=_JSON) for uri, name, text in found]
    )


async def templates() -> types.ListResourceTemplatesResult:
    found = [
        (f"{SANDBOXES}/{{sandbox}}", "status", "A sandbox's engine, folder, network and limits."),
        (
            f"{SANDBOXES}/{{sandbox}}/events{{?after}}",
            "sandbox events",
            "A sandbox's latest events, or those after a cursor.",
        ),
        (f"{EVENTS}{{?after}}", "events", "The events of all your sandboxes that follow a cursor."),
    ]
    return types.ListResourceTemplatesResult(
        resource_templates=[
            types.ResourceTemplate(uri_template=uri, name=name, description=text, mime_type=_JSON)
            for uri, name, text in found
        ]
    )


async def read(client: McpClient, uri: str) -> types.ReadResourceResult:
    with as_protocol_errors():
        reply = await client.invoke(*call_for(uri))
    text = msgspec.json.encode(results.fit(msgspec.to_builtins(reply), results.MAX_BYTES * 4)).decode()
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=uri, text=text, mime_type=_JSON)])


def call_for(uri: str) -> tuple[Operation[Any, Any], dict[str, object]]:
    """Return the operation and the fields that read a resource."""
    if not (match := _URI.fullmatch(uri)):
        hint = f"There are {EVENTS}, {SANDBOXES}, {SANDBOXES}/NAME and {SANDBOXES}/NAME/events."
        raise SandboxError("not_found", f"There is no resource {quoted(uri)}.", hint)
    if uri == SANDBOXES:
        return LIST, {}
    if match["one"]:
        return STATUS, {"sandbox": unquote(match["one"])}
    page = {"limit": _PAGE, "follow": False, "after": match["after"] and int(match["after"])}
    return (telemetry.EVENTS, page | {"sandbox": unquote(match["of"])}) if match["of"] else (telemetry.ALL_EVENTS, page)


@contextlib.contextmanager
def as_protocol_errors() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise MCPError(types.INVALID_PARAMS, error.message, error.to_json()) from None


class ResourceUpdates:
    """One client's subscriptions.

    Older clients subscribe to each resource. Newer ones open a stream that names several.
    """

    def __init__(self, client: McpClient) -> None:
        self._client = client
        self._bus = InMemorySubscriptionBus()
        self._streams = ListenHandler(self._bus, max_subscriptions=MAX_STREAMS)
        self._subscribed: set[str] = set()
        self._subscriber: ServerSession | None = None
        self._changed: set[ResourceUpdated | ResourcesListChanged] = set()
        self._has_changes = asyncio.Event()
        self._is_following = asyncio.Event()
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
        """Start following events, and return once none can be missed."""
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._notify())]
        await self._is_following.wait()

    async def _follow(self) -> None:
        """Follow the events of all the client's sandboxes, and reconnect when the gateway stops.

        A gateway that stops ends its sandboxes, so that counts as a change too.
        """
        while True:
            with contextlib.suppress(SandboxError):
                await self._client.session.invoke(telemetry.ALL_EVENTS, {}, self._on_event)
            self._is_following.set()
            self._mark_changed([SANDBOXES, EVENTS], is_list_changed=True)
            await asyncio.sleep(5)

    def _on_event(self, event: Event) -> None:
        if event.ready and self._is_following.is_set():  # reconnected, so events may have been missed
            self._mark_changed([SANDBOXES, EVENTS], is_list_changed=True)
        self._is_following.set()
        if event.item is None:
            return
        item = msgspec.convert(event.item, telemetry.SandboxEvent)
        names = [item.sandbox, item.name, item.kernel_id]
        if item.sandbox == self._client.default_id:
            names.append("default")
        uris = [EVENTS]
        for name in filter(None, names):
            uris += [f"{SANDBOXES}/{name}", f"{SANDBOXES}/{name}/events"]
        is_list_changed = item.kind in ("created", "deleted")
        if is_list_changed:
            uris.append(SANDBOXES)
        self._mark_changed(uris, is_list_changed)

    def _mark_changed(self, uris: list[str], is_list_changed: bool) -> None:
        self._changed.update(map(ResourceUpdated, uris))
        if is_list_changed:
            self._changed.add(ResourcesListChanged())
        self._has_changes.set()

    async def _notify(self) -> None:
        while await self._has_changes.wait():
            self._has_changes.clear()
            changed = self._changed
            self._changed = set()
            for change in changed:
                await self._bus.publish(change)
                if self._subscriber and isinstance(change, ResourcesListChanged):
                    await self._subscriber.send_resource_list_changed()
                elif self._subscriber and isinstance(change, ResourceUpdated) and change.uri in self._subscribed:
                    await self._subscriber.send_resource_updated(change.uri)
            await asyncio.sleep(_NOTIFY_SECONDS)
