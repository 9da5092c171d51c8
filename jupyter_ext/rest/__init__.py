"""The gateway's operations as REST, behind Jupyter's login. One handler serves all routes, so none can lack a check.

`prepare` authenticates and authorises the caller before any of the body is read. The call then runs as a task while the
body arrives, and is cancelled if the client disconnects.
"""

import asyncio
import contextlib
import sys
from collections.abc import Collection
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import APIHandler
from tornado import web
from tornado.iostream import StreamClosedError

from sandbox_kernel import client
from sandbox_kernel.api.lifecycle import Sandboxes
from sandbox_kernel.api.operation import Operation, fields
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.store.write_history import GuestWriteHistory
from sandbox_kernel.text import printable, quoted

from ..previews import public_origin_of
from ..root_dir import ServerRoot, root_of
from . import replies, requests, routes
from .requests import RequestBody

_KEEP_ALIVE_SECONDS = 3.0
"""How long connections stay open for the next call. An open one keeps its gateway from exiting."""

# Any reply may hold a guest's bytes, so these override the headers in the server's settings.
_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class GatewayCalls:
    """The server's one session with the gateways. It confines host paths to the server's root."""

    def __init__(self) -> None:
        self._session = client.Session(reading_creates=False)
        self._close_timer: asyncio.TimerHandle | None = None

    async def invoke(
        self,
        operation: Operation[Any, Any],
        given: dict[str, Any],
        root: ServerRoot,
        on_event: client.OnEvent | None,
        feed: client.Feed | None,
    ) -> Any:
        for field in fields(operation.request):
            path = given.get(field.name, field.default)
            if field.is_host_path and isinstance(path, str) and "\0" not in path:  # the operation refuses any other
                confine = root.confine_escaped if field.is_spelled else root.confine
                given[field.name] = await asyncio.to_thread(confine, path)
        try:
            return await self._session.invoke(operation, given, on_event, feed)
        finally:
            if self._close_timer:
                self._close_timer.cancel()
            # `close` leaves the connections that are in use, and the session opens new ones when it needs them.
            self._close_timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._session.close)


def rule(write_history: GuestWriteHistory) -> tuple[str, type[web.RequestHandler], dict[str, Any]]:
    """Return the REST entry for an extension's `handlers`."""
    return rf"/{routes.PREFIX}(?:/.*)?", Handler, {"calls": GatewayCalls(), "write_history": write_history}


@web.stream_request_body
class Handler(APIHandler):
    auth_resource = "sandbox"
    _route: routes.Route | None
    _in_path: dict[str, str]
    _task: asyncio.Task[None] | None = None

    def initialize(self, calls: GatewayCalls, write_history: GuestWriteHistory) -> None:
        self._calls = calls
        self._write_history = write_history
        self._body = RequestBody(self.request.headers)
        self._method = self.request.method or ""
        self._path = self.request.path.removeprefix(self.base_url + routes.PREFIX).removeprefix("/")
        routes_by_method = routes.matching(self._path)
        self._allowed = ["GET"] if self._path == routes.DESCRIPTION else sorted(routes_by_method)
        self._route, self._in_path = routes_by_method.get(self._method, (None, {}))
        # A GET does not count as activity, or a page that polls would keep the server from being culled.
        self._track_activity = self._method != "GET"

    def set_default_headers(self) -> None:
        super().set_default_headers()
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    async def prepare(self) -> None:  # type: ignore[override]
        self.current_user = None
        try:
            await super().prepare()
            if self._method == "OPTIONS":  # a browser's preflight, which carries no login
                self._body.discard()
                return
            if self.current_user and self._method == "GET" and self._may_come_from_a_page():
                self.check_xsrf_cookie()
        except web.HTTPError as error:
            if self.current_user:
                raise _cross_site(error) from None
        if not self.current_user:
            raise _not_logged_in()
        action = self._route.action if self._route else "read"
        if not await ensure_async(self.authorizer.is_authorized(self, self.current_user, action, self.auth_resource)):
            message = f"You do not have the permission '{action}' on the resource '{self.auth_resource}'."
            raise SandboxError("forbidden", message, "Ask whoever runs this Jupyter server.")
        connection: Any = self.request.connection
        connection.set_max_body_size(sys.maxsize)  # RequestBody limits JSON, and the sandbox's disk limits a file

    async def data_received(self, chunk: bytes) -> None:
        if self._method != "OPTIONS":
            self._start_call()
        await self._body.add(chunk)

    @web.authenticated
    async def get(self) -> None:
        task = self._start_call()
        await self._body.end()
        connection: Any = self.request.connection
        if connection.stream.closed():  # tornado does not report a hang-up that came with the request's last byte
            task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    head = post = put = patch = delete = get

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._task:
            self._task.cancel()

    def write_error(self, status_code: int, **details: Any) -> None:
        """Answer a refusal by `prepare` or Tornado, or an unexpected exception. The body is left unread."""
        error = details.get("exc_info", (None, None))[1]
        if not isinstance(error, SandboxError):
            known = {403: _not_logged_in(), 405: _no_route(self._method, self._path, self._allowed)}
            internal = SandboxError("internal", "The server extension failed.", "Jupyter's log has the details.")
            error = known.get(status_code, internal)
        self.set_status(replies.status_of(error))
        self._set_error_headers(error)
        self.finish(replies.encode(error.to_json()))

    def log_exception(self, typ: Any, value: Any, tb: Any) -> None:
        if not isinstance(value, SandboxError):
            super().log_exception(typ, value, tb)

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        """Decode one of Jupyter's own arguments. Never raise, since that could break an error's response."""
        return value.decode(errors="replace")

    def compute_etag(self) -> None:
        return None

    def _may_come_from_a_page(self) -> bool:
        """Return True if a GET needs an XSRF check, because a web page may have sent it.

        Jupyter checks no GET of its API, and every GET of a file.
        """
        is_a_file = self._route is not None and self._route.is_download
        headers = self.request.headers
        return is_a_file or "Referer" in headers or headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")

    def _start_call(self) -> asyncio.Task[None]:
        if not self._task:
            self._task = asyncio.create_task(self._serve())
            self._task.add_done_callback(lambda _: self._body.discard())
        return self._task

    async def _serve(self) -> None:
        with contextlib.suppress(StreamClosedError), contextlib.ExitStack() as stack:
            reply = replies.Reply(self)
            try:
                if self._route:
                    given = await self._read_fields(self._route)
                    reply = stack.enter_context(contextlib.closing(self._reply_for(self._route, given)))
                    await reply.succeed(await self._call(self._route, given, reply))
                elif self._method in self._allowed:
                    from .openapi import describe

                    await reply.succeed(await asyncio.to_thread(describe, self.base_url))
                else:
                    raise _no_route(self._method, self._path, self._allowed)
            except SandboxError as error:
                self._set_error_headers(error)
                await reply.fail(error)
            if not self._body.arrived.is_set():
                await self.flush()
                await self._body.linger()
                self.finish()

    async def _read_fields(self, route: routes.Route) -> dict[str, Any]:
        self._body.check()
        body = b"" if route.is_upload else await self._body.whole()
        return requests.read_fields(route, self._in_path, self.request.query_arguments, body)

    def _reply_for(self, route: routes.Route, given: dict[str, Any]) -> replies.Reply:
        self.set_status(route.status)
        if route.is_download:
            return replies.Download(self, given["path"])
        stream_type = None if route.is_upload else replies.stream_type(self.request.headers.get("Accept", ""))
        return replies.Stream(self, stream_type) if stream_type else replies.Reply(self)

    async def _call(self, route: routes.Route, given: dict[str, Any], reply: replies.Reply) -> object:
        if isinstance(reply, replies.Stream) and "stream" in route.operation.request.__struct_fields__:
            given["stream"] = True
        if "front" in route.operation.request.__struct_fields__:
            given["front"] = public_origin_of(self.request, self.base_url)
        contents = self.contents_manager
        root = ServerRoot(root_of(self.settings["serverapp"], contents), contents.allow_hidden, self._write_history)
        feed = self._body if route.is_upload else None
        result = await self._calls.invoke(route.operation, given, root, reply.on_event, feed)
        return result.sandboxes if isinstance(result, Sandboxes) else result

    def _set_error_headers(self, error: SandboxError) -> None:
        if error.reason == "wrong_method":
            self.set_header("Allow", ", ".join(self._allowed))
        if not self._body.arrived.is_set():
            self.set_header("Connection", "close")


def _no_route(method: str, path: str, allowed: Collection[str]) -> SandboxError:
    shown = quoted(f"{routes.PREFIX}/{path}")
    if allowed:
        return SandboxError(
            "wrong_method", f"{shown} takes no {printable(method, 20)}.", f"Use {' or '.join(allowed)}."
        )
    return SandboxError(
        "unknown_route", f"There is no route {shown}.", f"{routes.PREFIX}/{routes.DESCRIPTION} lists them all."
    )


def _not_logged_in() -> SandboxError:
    return SandboxError(
        "not_logged_in",
        "Jupyter does not know who is calling, or does not answer under this host name.",
        "Send the header `Authorization: token …`, to the address that `jupyter server list` shows.",
    )


def _cross_site(error: web.HTTPError) -> SandboxError:
    cause = printable(error.log_message or "it has another origin", 300).rstrip(".")
    hint = "With a login cookie, send the `_xsrf` cookie's value as the header X-XSRFToken. Or use a token."
    return SandboxError("forbidden", f"The request may come from another site: {cause}.", hint)
