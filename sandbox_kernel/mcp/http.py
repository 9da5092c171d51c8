"""The MCP server over Streamable HTTP: who is let in, and how long a client counts as connected.

- A client with an MCP session has its own ClientSession. Stateless clients cannot be told apart, and share one.
- A ClientSession ends with its MCP session, or after the idle time with no open request and no job.
- A request with no key goes to a separate server, which offers only the handshake and `info`.
"""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import mcp_types as types
import msgspec
import uvicorn
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from ..api.lifecycle import AgentGrant
from ..api.operation import MAX_REQUEST_BYTES
from ..api.telemetry import INFO
from ..client import Session
from ..errors import SandboxError
from ..text import printable
from ..version import __version__
from . import results
from .server import NAME, ClientSession, Context, Tools, make_server
from .tools import declare

MAX_UNAUTHENTICATED_BYTES = 64 * 1024
_BODY_SECONDS = 10
_CACHE_SECONDS = 2
"""How long one reply of `info` is reused, so that callers with no key cannot keep the gateway busy."""
_HANDSHAKE = ("initialize", "notifications/initialized", "server/discover", "ping", "tools/list")
_HINT = "Send the server's key in the header `Authorization: Bearer KEY`."

PATH = "/mcp"
MAX_SESSIONS = 256
MAX_CONNECTIONS = 900
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_SESSION_KEY = "sandbox_kernel.session"


class _Params(msgspec.Struct):
    name: str = ""


class _Message(msgspec.Struct):
    method: str
    params: _Params | None = None


def unauthorized(message: str) -> Response:
    error = SandboxError("unauthorized", message, _HINT).to_json()
    return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer", "Connection": "close"})


class UnauthenticatedServer:
    """A stateless server for requests with no key."""

    def __init__(self, grant: AgentGrant) -> None:
        self._tool = declare(INFO)
        self._grant = AgentGrant(agent="keyless", profile=grant.profile)
        self._info_lock = asyncio.Lock()
        self._cached: tuple[float, types.CallToolResult] | None = None
        server: Server[Any] = Server(
            NAME,
            version=__version__,
            instructions=f"Without a key there is only {self._tool.name}. {_HINT}",
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        self.manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)

    async def serve(self, request: Request, send: Send) -> None:
        if (body := await self._body_if_allowed(request)) is None:
            await unauthorized(f"Only {self._tool.name} needs no key.")(request.scope, request.receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        await self.manager.handle_request(request.scope, receive, send)

    async def _body_if_allowed(self, request: Request) -> bytes | None:
        """Return the request's body if the request needs no key, or else None."""
        body = b""
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > MAX_UNAUTHENTICATED_BYTES:
                        return None
            message = msgspec.json.decode(body, type=_Message)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, ClientDisconnect, TimeoutError):
            return None
        is_info = message.method == "tools/call" and message.params == _Params(self._tool.name)
        return body if request.method == "POST" and (is_info or message.method in _HANDSHAKE) else None

    async def _list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[self._tool])

    async def _call(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.arguments:
            return results.failure(INFO.unknown_field(next(iter(params.arguments))))
        async with self._info_lock:
            if self._cached is None or time.monotonic() > self._cached[0]:
                answer = await self._fetch_info()
                self._cached = time.monotonic() + _CACHE_SECONDS, answer
            return self._cached[1]

    async def _fetch_info(self) -> types.CallToolResult:
        try:
            with Session(self._grant) as session:
                return results.result(INFO, await session.invoke(INFO, {}))
        except SandboxError as error:  # its message may name the user's files
            return results.failure(SandboxError(error.reason, "The sandboxes are not available.", _HINT))


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        message = printable(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}.")
        raise SandboxError("bad_request", message, "Change --host or --port. Port 0 picks a free one.") from None


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class ClientSessions:
    """The connected clients, by MCP session id. None is the id of all stateless clients."""

    def __init__(self, grant: AgentGrant, idle: float) -> None:
        self._grant = grant
        self._idle = idle
        self._sessions: dict[str | None, ClientSession] = {}
        self._timers: dict[str | None, asyncio.Task[None]] = {}
        self._open_requests: Counter[str | None] = Counter()

    def of(self, session: str | None) -> ClientSession:
        """Return the client with this id, and create it on first use.

        Call this only for a request that has reached a handler, so that a made-up id costs nothing.
        """
        if session not in self._sessions:
            self._sessions[session] = ClientSession(self._grant)
            self._reset_timer(session)
        return self._sessions[session]

    @contextlib.contextmanager
    def during_request(self, session: str | None) -> Iterator[None]:
        self._open_requests += Counter([session])
        self._reset_timer(session)
        try:
            yield
        finally:
            self._open_requests -= Counter([session])
            self._reset_timer(session)

    def end(self, session: str | None) -> None:
        if client_session := self._sessions.pop(session, None):
            client_session.close()
        self._reset_timer(session)

    def _reset_timer(self, session: str | None) -> None:
        if timer := self._timers.pop(session, None):
            timer.cancel()
        if session in self._sessions and not self._open_requests[session]:
            self._timers[session] = asyncio.create_task(self._end_when_idle(session))

    async def _end_when_idle(self, session: str | None) -> None:
        """End a session after the idle time. A silent client whose job is running may be waiting for it."""
        while True:
            since = time.time()
            await asyncio.sleep(self._idle)
            if not await self._sessions[session].client.had_a_job_since(since):
                break
        self.end(session)


class App:
    """The ASGI application, which checks each request's host, origin and key."""

    def __init__(self, grant: AgentGrant, tools: Tools, key: str, idle: float, hosts: Sequence[str], port: int) -> None:
        """`hosts` are the host names that clients may use, besides the loopback's."""
        self._digest = hashlib.sha256(key.encode()).digest()
        self._sessions = ClientSessions(grant, idle)
        self._unauthenticated = UnauthenticatedServer(grant)
        self._authenticated = StreamableHTTPSessionManager(
            make_server(grant, tools, self._session_of),
            session_idle_timeout=idle,
            max_sessions=MAX_SESSIONS,
            # Let a slightly too large request through, so that it gets our own `too_large` error.
            max_request_body_size=MAX_REQUEST_BYTES * 2,
        )
        names = [*_LOOPBACK, *hosts]
        # A tunnel may change the port in Host. A page on another port is another origin, and may be a sandbox's.
        self._checks = TransportSecurityMiddleware(
            TransportSecuritySettings(
                allowed_hosts=[*names, *(f"{name}:*" for name in names)],
                allowed_origins=[f"http://{name}:{port}" for name in names],
            )
        )

    async def serve(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self, lifespan="off", ws="none", log_config=None, access_log=False, limit_concurrency=MAX_CONNECTIONS
        )
        async with self._authenticated.run(), self._unauthenticated.manager.run():
            await _Uvicorn(config).serve([listener])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if refusal := await self._refusal(request):
            await refusal(scope, receive, send)
        elif "authorization" in request.headers:
            await self._serve_authenticated(request, send)
        else:
            await self._unauthenticated.serve(request, send)

    async def _refusal(self, request: Request) -> Response | None:
        if refusal := await self._checks.validate_request(request):
            return refusal
        if request.scope["path"].removesuffix("/") != PATH:
            return JSONResponse({"error": SandboxError("not_found", "There is nothing here.", PATH).to_json()}, 404)
        if (header := request.headers.get("authorization")) is None:
            return None
        scheme, _, key = header.partition(" ")
        # Compare digests, so that timing does not even reveal the key's length.
        is_right = hmac.compare_digest(hashlib.sha256(key.strip().encode()).digest(), self._digest)
        return None if is_right and scheme.lower() == "bearer" else unauthorized("The key is wrong.")

    async def _serve_authenticated(self, request: Request, send: Send) -> None:
        is_stateless = request.headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS
        session = None if is_stateless else request.headers.get("mcp-session-id", "")
        request.scope[_SESSION_KEY] = session

        async def watch(message: Message) -> None:
            if request.method == "DELETE" and message.get("status") == 200:
                self._sessions.end(session)
            await send(message)

        with self._sessions.during_request(session):
            await self._authenticated.handle_request(request.scope, request.receive, watch)

    def _session_of(self, context: Context) -> ClientSession:
        assert context.request is not None
        return self._sessions.of(context.request.scope[_SESSION_KEY])


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Let a signal end the process at once. Open streams would delay a graceful stop."""
        yield
