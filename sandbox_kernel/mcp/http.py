"""Streamable HTTP: who is let in, and how long an agent counts as connected.

A client with a session has a visit of its own. Those with none cannot be told apart, and share one.
A visit ends with its session, or once it has had no open request and no job for the idle time.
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
from . import results
from .server import NAME, VERSION, ClientSession, Context, Tools, make_server
from .tools import declare

MAX_UNAUTHENTICATED_BYTES = 64 * 1024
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


class UnauthenticatedServer:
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
                    if len(body := body + piece) > MAX_UNAUTHENTICATED_BYTES:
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


PATH = "/mcp"
MAX_SESSIONS = 256
MAX_CONNECTIONS = 900
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_VISIT = "sandbox_kernel.visit"


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        message = printable(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}.")
        raise SandboxError("bad_request", message, "Change --host or --port. Port 0 picks a free one.") from None


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class ClientSessions:
    def __init__(self, terms: AgentGrant, idle: float) -> None:
        self._terms, self._idle = terms, idle
        self._visits: dict[str | None, ClientSession] = {}
        self._timers: dict[str | None, asyncio.Task[None]] = {}
        self._open: Counter[str | None] = Counter()

    def of(self, session: str | None) -> ClientSession:
        """Only for a request that has reached a handler, so a made-up session costs nothing."""
        if session not in self._visits:
            self._visits[session] = ClientSession(self._terms)
            self._reconsider(session)
        return self._visits[session]

    @contextlib.contextmanager
    def during_request(self, session: str | None) -> Iterator[None]:
        self._open += Counter([session])
        self._reconsider(session)
        try:
            yield
        finally:
            self._open -= Counter([session])
            self._reconsider(session)

    def end(self, session: str | None) -> None:
        if visit := self._visits.pop(session, None):
            visit.close()
        self._reconsider(session)

    def _reconsider(self, session: str | None) -> None:
        if timer := self._timers.pop(session, None):
            timer.cancel()
        if session in self._visits and not self._open[session]:
            self._timers[session] = asyncio.create_task(self._end_when_idle(session))

    async def _end_when_idle(self, session: str | None) -> None:
        """Silence does not show that an agent has gone: it may be waiting for a job."""
        while True:
            since = time.time()
            await asyncio.sleep(self._idle)
            if not await self._visits[session].agent.had_a_job_since(since):
                break
        self.end(session)


class App:
    def __init__(self, terms: AgentGrant, tools: Tools, key: str, idle: float, hosts: Sequence[str], port: int) -> None:
        """`hosts` are the names that it goes by, besides the loopback's."""
        self._digest = hashlib.sha256(key.encode()).digest()
        self._visits = ClientSessions(terms, idle)
        self._keyless = UnauthenticatedServer(terms)
        self._keyed = StreamableHTTPSessionManager(
            make_server(terms, tools, self._visit_of),
            session_idle_timeout=idle,
            max_sessions=MAX_SESSIONS,
            # So that a request a little too large gets the error that it would on any face.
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
        async with self._keyed.run(), self._keyless.manager.run():
            await _Uvicorn(config).serve([listener])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if refusal := await self._refusal(request):
            await refusal(scope, receive, send)
        elif "authorization" in request.headers:
            await self._serve_agent(request, send)
        else:
            await self._keyless.serve(request, send)

    async def _refusal(self, request: Request) -> Response | None:
        if refusal := await self._checks.validate_request(request):
            return refusal
        if request.scope["path"].removesuffix("/") != PATH:
            return JSONResponse({"error": SandboxError("not_found", "There is nothing here.", PATH).to_json()}, 404)
        if (header := request.headers.get("authorization")) is None:
            return None
        scheme, _, key = header.partition(" ")
        # Digests have one length, so the time taken does not give away even the key's.
        is_right = hmac.compare_digest(hashlib.sha256(key.strip().encode()).digest(), self._digest)
        return None if is_right and scheme.lower() == "bearer" else unauthorized("The key is wrong.")

    async def _serve_agent(self, request: Request, send: Send) -> None:
        is_stateless = request.headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS
        session = request.scope[_VISIT] = None if is_stateless else request.headers.get("mcp-session-id", "")

        async def watch(message: Message) -> None:
            if request.method == "DELETE" and message.get("status") == 200:
                self._visits.end(session)
            await send(message)

        with self._visits.during_request(session):
            await self._keyed.handle_request(request.scope, request.receive, watch)

    def _visit_of(self, context: Context) -> ClientSession:
        assert context.request is not None
        return self._visits.of(context.request.scope[_VISIT])


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A signal ends the process at once, and the gateway cleans up. Streams would hold up a gentler stop."""
        yield
