"""The resources under sandbox://."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError

from ..api import telemetry as insight
from ..api.lifecycle import LIST, STATUS
from ..api.operation import Operation
from ..errors import SandboxError
from ..text import printable, quoted
from . import bounds
from .agent import Agent

SANDBOXES, EVENTS = "sandbox://sandboxes", "sandbox://events"
_JSON = "application/json"
_URI = re.compile(
    r"sandbox://(?:sandboxes|sandboxes/(?P<one>[^/?]+)|(?:sandboxes/(?P<of>[^/?]+)/)?events(?:\?after=(?P<after>\d{1,15}))?)"
)
_PAGE = 50


async def listing(agent: Agent) -> types.ListResourcesResult:
    with as_protocol_errors():
        boxes = (await agent.invoke(LIST, {})).sandboxes
    found = [
        (SANDBOXES, "sandboxes", "The sandboxes that you can use."),
        (EVENTS, "events", f"The latest {_PAGE} events of them all."),
        *((f"{SANDBOXES}/{box.name}", box.name, printable(f"Its status. {box.title}".strip())) for box in boxes),
    ]
    return types.ListResourcesResult(
        resources=[types.Resource(uri=uri, name=name, description=text, mime_type=_JSON) for uri, name, text in found]
    )


async def templates() -> types.ListResourceTemplatesResult:
    found = [
        (f"{SANDBOXES}/{{sandbox}}", "status", "A sandbox's engine, folder, network and limits."),
        (f"{SANDBOXES}/{{sandbox}}/events{{?after}}", "sandbox events", "Its latest events, or those after a cursor."),
        (f"{EVENTS}{{?after}}", "events", "The events of all your sandboxes that follow a cursor."),
    ]
    return types.ListResourceTemplatesResult(
        resource_templates=[
            types.ResourceTemplate(uri_template=uri, name=name, description=text, mime_type=_JSON)
            for uri, name, text in found
        ]
    )


async def read(agent: Agent, uri: str) -> types.ReadResourceResult:
    with as_protocol_errors():
        reply = await agent.invoke(*call_for(uri))
    text = msgspec.json.encode(bounds.fit(msgspec.to_builtins(reply), bounds.MAX_BYTES * 4)).decode()
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=uri, text=text, mime_type=_JSON)])


def call_for(uri: str) -> tuple[Operation[Any, Any], dict[str, object]]:
    if not (match := _URI.fullmatch(uri)):
        hint = f"There are {EVENTS}, {SANDBOXES}, {SANDBOXES}/NAME and {SANDBOXES}/NAME/events."
        raise SandboxError("not_found", f"There is no resource {quoted(uri)}.", hint)
    if uri == SANDBOXES:
        return LIST, {}
    if match["one"]:
        return STATUS, {"sandbox": unquote(match["one"])}
    page = {"limit": _PAGE, "follow": False, "after": match["after"] and int(match["after"])}
    return (insight.EVENTS, page | {"sandbox": unquote(match["of"])}) if match["of"] else (insight.ALL_EVENTS, page)


@contextlib.contextmanager
def as_protocol_errors() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise MCPError(types.INVALID_PARAMS, error.message, error.to_json()) from None
