"""What a client with no key gets over HTTP: the handshake, and `info`. It is a server of its own, with no sessions."""

import asyncio
import time
from typing import Any

import mcp_types as types
import msgspec
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Send

from ..api.lifecycle import AgentGrant
from ..api.telemetry import INFO
from ..client import Session
from ..errors import SandboxError
from . import results
from .server import NAME, VERSION
from .tools import declare

MAX_BYTES = 64 * 1024
_PATIENCE = 10
_FRESH = 2
"""An answer serves everyone for this many seconds, so strangers cannot keep the gateway busy."""
_HANDSHAKE = ("initialize", "notifications/initialized", "server/discover", "ping", "tools/list")
_HINT = "Send the server's key in the header `Authorization: Bearer KEY`."


class _Params(msgspec.Struct):
    name: str = ""


class _Message(msgspec.Struct):
    method: str
    params: _Params | None = None


def unauthorized(message: str) -> Response:
    error = SandboxError("unauthorized", message, _HINT).to_json()
    return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer", "Connection": "close"})


class Keyless:
    def __init__(self, terms: AgentGrant) -> None:
        self._tool = declare(INFO)
        self._terms = AgentGrant(agent="keyless", profile=terms.profile)
        self._asking = asyncio.Lock()
        self._answer: tuple[float, types.CallToolResult] | None = None
        server: Server[Any] = Server(
            NAME,
            version=VERSION,
            instructions=f"Without a key there is only {self._tool.name}. {_HINT}",
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        self.manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)

    async def serve(self, request: Request, send: Send) -> None:
        if (body := await self._open_request(request)) is None:
            await unauthorized(f"Only {self._tool.name} needs no key.")(request.scope, request.receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        await self.manager.handle_request(request.scope, receive, send)

    async def _open_request(self, request: Request) -> bytes | None:
        """Its body, if it is one that needs no key."""
        body = b""
        try:
            async with asyncio.timeout(_PATIENCE):
                async for piece in request.stream():
                    if len(body := body + piece) > MAX_BYTES:
                        return None
            message = msgspec.json.decode(body, type=_Message)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, ClientDisconnect, TimeoutError):
            return None
        is_info = message.method == "tools/call" and message.params == _Params(self._tool.name)
        return body if request.method == "POST" and (is_info or message.method in _HANDSHAKE) else None

    async def _list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[self._tool])

    async def _call(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        for name in params.arguments or ():
            return results.failure(INFO.refusal(ValueError(f"Object contains unknown field `{name}`")))
        async with self._asking:
            if self._answer is None or time.monotonic() > self._answer[0]:
                answer = await self._ask()
                self._answer = time.monotonic() + _FRESH, answer
            return self._answer[1]

    async def _ask(self) -> types.CallToolResult:
        try:
            with Session(self._terms) as session:
                return results.result(INFO, await session.invoke(INFO, {}))
        except SandboxError as error:  # its words may name the user's files
            return results.failure(SandboxError(error.reason, "The sandboxes are not available.", _HINT))
