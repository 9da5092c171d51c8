"""The MCP server, on any transport.

It has no rules of its own: each call goes to the gateway with the client's grant.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import mcp_types as types
from mcp.server import Server, ServerRequestContext
from mcp.server.lowlevel import NotificationOptions
from mcp.server.models import InitializationOptions
from mcp.server.stdio import stdio_server

from ..api import messages as m
from ..api.commands import JobLog
from ..api.lifecycle import AgentGrant
from ..api.operation import Operation
from ..api.operations import OPERATIONS
from ..errors import SandboxError, suggest
from ..policy.access import Principal, Role, authorize
from ..text import printable, quoted
from ..version import __version__
from . import resources, results
from .mcp_client import McpClient
from .resources import ResourceUpdates
from .tools import declare, instructions
from .toolsets import tool_name, toolset_of

NAME = "sandbox-kernel"
Tools = Mapping[str, Operation[Any, Any]]
Context = ServerRequestContext[Any, Any]


class ClientSession:
    """An MCP client and its subscriptions, from when it connects until it disconnects."""

    def __init__(self, grant: AgentGrant) -> None:
        self.client = McpClient(grant)
        self.updates = ResourceUpdates(self.client)

    def close(self) -> None:
        self.updates.close()
        self.client.session.close()


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """Announce that the list of resources can change. The HTTP transport passes no options."""
        return super().create_initialization_options(NotificationOptions(resources_changed=True))


def make_server(grant: AgentGrant, tools: Tools, session_of: Callable[[Context], ClientSession]) -> Server[Any]:
    """Build a server with these tools. `session_of` gives the client that made a request."""
    declared = {name: declare(operation) for name, operation in tools.items()}

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(declared.values()))

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if params.name not in tools:
                raise _not_offered(params.name, tools)
            return await _call(context, session_of(context), tools[params.name], params.arguments or {})
        except SandboxError as error:
            return results.failure(error)

    return _Server(
        NAME,
        version=__version__,
        instructions=instructions(grant),
        get_tool_input_schema=lambda name: declared[name].input_schema if name in declared else None,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=lambda context, _: resources.listing(session_of(context).client),
        on_list_resource_templates=lambda *_: resources.templates(),
        on_read_resource=lambda context, params: resources.read(session_of(context).client, params.uri),
        on_subscribe_resource=lambda context, params: session_of(context).updates.subscribe(context, params.uri),
        on_unsubscribe_resource=lambda context, params: session_of(context).updates.unsubscribe(params.uri),
        on_subscriptions_listen=lambda context, params: session_of(context).updates.listen(context, params),
    )


async def serve_stdio(grant: AgentGrant, tools: Tools) -> None:
    """Serve one client until standard input ends."""
    session = ClientSession(grant)
    server = make_server(grant, tools, lambda _: session)
    try:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    finally:
        session.close()


async def _call(
    context: Context, session: ClientSession, operation: Operation[Any, Any], arguments: Mapping[str, Any]
) -> types.CallToolResult:
    notices = []
    steps = itertools.count(1)

    async def on_event(event: m.Event) -> None:
        if event.progress and event.progress.startswith("[sandbox] "):
            notices.append(event.progress.removeprefix("[sandbox] "))
        elif event.progress:
            await context.session.report_progress(next(steps), message=printable(event.progress, 200))

    reply = await session.client.invoke(operation, arguments, on_event)
    if isinstance(reply, JobLog):
        notices += await results.denials_during(session.client, arguments.get("sandbox"), reply)
    return results.result(operation, reply, notices)


def _not_offered(name: str, tools: Tools) -> SandboxError:
    """Make the error for a tool that this server lacks: it is forbidden, in another toolset, or misspelt."""
    operation = next((op for op in OPERATIONS.values() if tool_name(op) == name and op.faces), None)
    if operation and (refusal := authorize(Principal(Role.AGENT, ""), operation, None)):
        return refusal
    hint = suggest(name[:100], tools)
    if operation and "mcp" in operation.faces:
        hint = f"Ask the user to launch this server with `--toolset {toolset_of(operation)}`."
    return SandboxError("unknown_operation", f"There is no tool {quoted(name)} here.", hint)
