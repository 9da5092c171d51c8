"""Jupyter's part in previews: passing their requests to the gateway, and serving the page that frames one.

A preview's request is taken out of Jupyter before any handler sees it. So a preview's host has none of Jupyter's pages,
no preview key reaches the log, and no response has a cookie of Jupyter's.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from html import escape
from typing import Any
from urllib.parse import unquote_plus

import h11
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from tornado import httputil, routing, web
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream, StreamClosedError

from sandbox_kernel.aio import TaskSet
from sandbox_kernel.api.ports import (
    NO_PREVIEW_PAGE,
    OPEN_PREVIEW,
    OpenedPreview,
    PreviewHandoff,
    PublicOrigin,
    error_page,
)
from sandbox_kernel.client import Session
from sandbox_kernel.client import previews as client
from sandbox_kernel.client.previews import hub_route
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.policy import previews
from sandbox_kernel.policy.browser import PAGE_RIGHTS
from sandbox_kernel.policy.previews import ID
from sandbox_kernel.wire.http import encode_request

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip", "X-Scheme")

_STYLE = (
    "html,body{height:100%;margin:0}body{display:flex;flex-direction:column;font:12px system-ui,sans-serif}"
    "iframe{flex:1;border:0;width:100%;background:white}"
    "p{margin:0;padding:4px 10px;background:#fff8e1;color:#5d4700;border-top:1px solid #e6d9a8}"
)


def scheme_of(request: HTTPServerRequest) -> str:
    """Return the scheme that the browser used. A caller who lies about it only spoils their own URLs."""
    forwarded = request.headers.get("X-Forwarded-Proto") or request.headers.get("X-Scheme") or ""
    return "https" if "https" in (request.protocol, forwarded.partition(",")[0].strip().lower()) else "http"


def public_origin_of(request: HTTPServerRequest, base_url: str) -> PublicOrigin:
    """Describe how the browser reaches this server."""
    is_direct = not (hub_route() or any(name in request.headers for name in _PROXY_HEADERS))
    host = request.host.lower()
    return PublicOrigin(scheme=scheme_of(request), host=host, base_url=base_url, is_direct=is_direct, route=hub_route())


def install_passthrough(server: Any) -> None:
    """Route previews' requests before all of Jupyter's own rules."""
    router = _PassthroughRouter(server)
    server.web_app.default_router.rules.insert(0, routing.Rule(routing.AnyMatches(), router))


class _PassthroughRouter(routing.Router):
    """Takes each request for a preview, and passes it to the gateway without Jupyter's tokens."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._base = server.base_url + previews.PATH
        self._tasks = TaskSet()

    def find_handler(self, request: httputil.HTTPServerRequest, **_: Any) -> httputil.HTTPMessageDelegate | None:
        preview_host = request.headers.get(client.OWN_HOST, "")
        if previews.read_host(preview_host):
            del request.headers[client.OWN_HOST]
            request.headers["Host"] = preview_host
            request.host = preview_host
        target = request.uri or ""
        own_host = previews.read_host(request.headers.get("Host", ""))
        if own_host and client.VIA_HUB in request.headers:
            target = target.removeprefix(self._base + own_host.key)
        elif not own_host and not target.startswith(self._base):
            return None
        key = own_host.key if own_host else previews.key_in_path(target, self._base)

        def start(stream: IOStream) -> None:
            self._tasks.spawn(self._forward(_TornadoDuplex(stream), request, key, target))

        return _Detacher(request, start)

    async def _forward(
        self, browser: "_TornadoDuplex", request: httputil.HTTPServerRequest, key: str | None, target: str
    ) -> None:
        with contextlib.closing(browser):
            if key is None:
                await client.refuse(browser)
                return
            tokens = {getattr(self._server.identity_provider, "token", ""), os.environ.get("JUPYTERHUB_API_TOKEN", "")}
            if not previews.read_host(request.host) and "_xsrf" in request.cookies:
                tokens.add(request.cookies["_xsrf"].value)
            tokens.discard("")
            request.headers.setdefault("Host", request.host)  # HTTP/1.0 may omit it, and h11 requires it
            headers = _headers_without(request.headers, tokens)
            try:
                head = encode_request(request.method or "", _target_without(target, tokens), headers, request.version)
            except h11.LocalProtocolError:
                await client.refuse(browser)
                return
            await client.to_gateway(browser, key, PreviewHandoff(scheme_of(request), self._base), head)


def _target_without(target: str, tokens: Collection[str]) -> str:
    """Remove Jupyter's tokens from a URL's query. They are matched by value, since apps have their own `token`."""
    path, separator, query = target.partition("?")
    kept = [part for part in query.split("&") if unquote_plus(part.partition("=")[2]) not in tokens]
    return path + separator + "&".join(kept) if kept else path


def _headers_without(headers: httputil.HTTPHeaders, tokens: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the headers without Jupyter's tokens, which may also be in a websocket subprotocol.

    The gateway also drops the usual credential headers by name.
    """
    for name, value in headers.get_all():
        if name.lower() == "sec-websocket-protocol":
            offered = (word.strip() for word in value.split(","))
            value = ", ".join(word for word in offered if word.rpartition(".")[2] not in tokens)
        if value and value not in tokens:
            yield name, value


class _Detacher(httputil.HTTPMessageDelegate):
    """Detaches a request's connection from Tornado once its headers have arrived."""

    def __init__(self, request: httputil.HTTPServerRequest, on_stream: Any) -> None:
        self._connection: Any = request.connection
        self._on_stream = on_stream

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._on_stream(self._connection.detach())


class _TornadoDuplex:
    """A Tornado stream with the interface of a Duplex."""

    def __init__(self, stream: IOStream) -> None:
        self._stream = stream
        stream.set_nodelay(True)

    async def read(self) -> bytes:
        try:
            return await self._stream.read_bytes(256 * 1024, partial=True)
        except StreamClosedError:
            return b""

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    def close(self) -> None:
        self._stream.close()

    end = abort = close


class PreviewFrameHandler(JupyterHandler):
    """`sandbox/open/ID`: a page for a logged-in user, with the preview in a frame.

    A page's own policy cannot stop it from navigating to any address, but its parent's `frame-src` can.
    """

    auth_resource = "sandbox"

    @web.authenticated
    @authorized
    async def get(self, id: str) -> None:
        self._set_policy("'none'")
        try:
            opened = await self._open_preview(id)
        except SandboxError as error:
            is_gone = error.reason in ("not_found", "no_such_preview")
            self.set_status(404 if is_gone else 503)
            self.write(NO_PREVIEW_PAGE if is_gone else error_page(error.message, error.hint))
            return
        self._set_policy(" ".join([opened.preview.url or "'none'", *opened.sources]))
        self.write(_frame_page(opened))

    async def _open_preview(self, id: str) -> OpenedPreview:
        if not (found := ID.fullmatch(id)):
            raise SandboxError("not_found", "That is not a preview's id.", "Open a preview.")
        with Session(reading_creates=False) as session:
            fields: dict[str, Any] = {
                "sandbox": found[1],
                "id": id,
                "front": public_origin_of(self.request, self.base_url),
            }
            return await session.invoke(OPEN_PREVIEW, fields)

    def _set_policy(self, frames: str) -> None:
        """Replace the server's Content-Security-Policy, which on a Hub allows no framing at all."""
        policy = f"default-src 'none'; style-src 'unsafe-inline'; frame-src {frames}; frame-ancestors 'self'"
        self.set_header("Content-Security-Policy", policy)
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("Cache-Control", "no-store")
        self.clear_header("X-Frame-Options")
        self.clear_header("Access-Control-Allow-Origin")


def _frame_page(opened: OpenedPreview) -> str:
    preview = opened.preview
    title = escape(f"Port {preview.port} of {opened.sandbox}")
    rights = PAGE_RIGHTS
    notes = ""
    if opened.has_origin:
        rights += " allow-same-origin"
    else:
        notes = f"<p>{escape(' '.join(preview.notes).replace('`', ''))}</p>"
    frame = (
        f'<iframe title="{title}" sandbox="{rights}" allow="fullscreen *" src="{escape(preview.url or "")}"></iframe>'
    )

    head = f'<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}{frame}{notes}'
