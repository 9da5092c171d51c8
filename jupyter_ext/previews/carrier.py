"""Taking a preview's requests out of Jupyter before any handler sees them.

So a preview's host has none of Jupyter's pages, no key reaches the log, and no reply has a cookie of Jupyter's.
"""

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote_plus

from tornado import httputil, routing
from tornado.iostream import IOStream, StreamClosedError

from sandbox_kernel.api.ports import PreviewHandoff
from sandbox_kernel.client import previews as client
from sandbox_kernel.policy import previews

from .front import scheme_of


def install(server: Any) -> None:
    carrier = _Carrier(server)
    server.web_app.default_router.rules.insert(0, routing.Rule(routing.AnyMatches(), carrier))


class _Carrier(routing.Router):
    def __init__(self, server: Any) -> None:
        self._server, self._base = server, server.base_url + previews.PATH
        self._tasks: set[asyncio.Task[None]] = set()

    def find_handler(self, request: httputil.HTTPServerRequest, **_: Any) -> httputil.HTTPMessageDelegate | None:
        if previews.read_host(meant := request.headers.get(client.OWN_HOST, "")):
            del request.headers[client.OWN_HOST]
            request.host = request.headers["Host"] = meant
        target, own = request.uri or "", previews.read_host(request.headers.get("Host", ""))
        if own and client.VIA_HUB in request.headers:
            target = target.removeprefix(self._base + own.key)
        elif not own and not target.startswith(self._base):
            return None
        key = own.key if own else previews.key_in_path(target, self._base)
        return _Handover(request, lambda stream: self._start(stream, request, key, target))

    def _start(self, stream: IOStream, request: httputil.HTTPServerRequest, key: str | None, target: str) -> None:
        task = asyncio.create_task(self._carry(_Stream(stream), request, key, target))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _carry(
        self, browser: "_Stream", request: httputil.HTTPServerRequest, key: str | None, target: str
    ) -> None:
        with contextlib.closing(browser):
            if key is None:
                await client.refuse(browser)
                return
            tokens = {getattr(self._server.identity_provider, "token", ""), os.environ.get("JUPYTERHUB_API_TOKEN", "")}
            if not previews.read_host(request.host) and "_xsrf" in request.cookies:
                tokens.add(request.cookies["_xsrf"].value)
            tokens.discard("")
            headers = _headers_without(request.headers, tokens)
            head = client.write_head(request.method or "", _without(target, tokens), request.version, headers)
            await client.to_gateway(browser, key, PreviewHandoff(scheme_of(request), self._base), head)


def _without(target: str, tokens: Collection[str]) -> str:
    """By value, since apps have tokens of their own."""
    path, mark, query = target.partition("?")
    kept = [part for part in query.split("&") if unquote_plus(part.partition("=")[2]) not in tokens]
    return path + mark * bool(kept) + "&".join(kept)


def _headers_without(headers: httputil.HTTPHeaders, tokens: Collection[str]) -> Iterator[tuple[str, str]]:
    """The gateway drops those that hold credentials by their names. A subprotocol may hold one too."""
    for name, value in headers.get_all():
        if name.lower() == "sec-websocket-protocol":
            offered = (word.strip() for word in value.split(","))
            value = ", ".join(word for word in offered if word.rpartition(".")[2] not in tokens)
        if value and value not in tokens:
            yield name, value


class _Handover(httputil.HTTPMessageDelegate):
    def __init__(self, request: httputil.HTTPServerRequest, take: Any) -> None:
        self._connection: Any = request.connection
        self._take = take

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._take(self._connection.detach())


class _Stream:
    """Tornado's, as a duplex."""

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
