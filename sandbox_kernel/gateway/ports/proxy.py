"""One request of a browser, streamed to the guest's server and back."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import h11
import msgspec

from ...aio import Interrupted, run_until
from ...api.ports import NO_PREVIEW_PAGE, PreviewHandoff, error_page
from ...errors import SandboxError
from ...policy.hosts import Endpoint, parse_host
from ...text import quoted
from ...wire.aio import Duplex, PrefixedStream, copy_stream
from ...wire.http import Headers, HttpPeer, header
from ..network.network import Network
from ..sandbox.notices import CONNECTIONS
from . import headers
from .preview import PATH_MODE, REPORTS, ActivePreview, PreviewRoute, find_route

MAX_BYTES = 64 * 1024
_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


class _Violation(msgspec.Struct, rename="kebab"):
    blocked_uri: str


class _Report(msgspec.Struct, rename="kebab"):
    csp_report: _Violation


def explain(visit: PreviewRoute, body: bytes) -> None:
    """A stranger with a public link does not get to write in the notebook."""
    entry, network = visit.entry, visit.entry.sandbox.feature(Network)
    with contextlib.suppress(msgspec.DecodeError, RecursionError, ValueError):
        url = urlsplit(msgspec.json.decode(body, type=_Report).csp_report.blocked_uri)
        if entry.public or url.scheme not in _PORTS or visit.key.decode() in url.geturl():
            return
        if visit.prefix and url.netloc.encode() == visit.host:
            entry.trouble = f"The app on port {entry.port} asks for {quoted(url.path)}, which path mode cannot serve."
            entry.sandbox.notices.show(f"{entry.trouble} {PATH_MODE}", CONNECTIONS)
            return
        endpoint = Endpoint(parse_host(url.hostname or ""), url.port or _PORTS[url.scheme])
        if denial := network.gate.policy.check_name(endpoint):
            network.observer.refused(endpoint, denial)
        else:
            entry.sandbox.notices.show(
                f"A preview did not load from {endpoint}. Reload it if that is newly allowed. "
                "A page reaches only names that allow_net lists itself, with no route, and only by HTTPS.",
                CONNECTIONS,
            )


_TYPES = (b"text/html", b"application/json", b"text/event-stream")
_OF_A_FILE = (b"last-modified", b"content-disposition", b"content-range", b"content-encoding")


def is_generated(head: h11.Response) -> bool:
    """A file is passed on to the byte."""
    kind = header(head, b"content-type").partition(b";")[0].strip()
    return kind in _TYPES and not any(header(head, name) for name in _OF_A_FILE)


class UrlRewriter:
    def __init__(self, visit: PreviewRoute) -> None:
        self._new = {visit.inside: visit.outside, b"ws://" + visit.inner_host: b"ws" + visit.outside[4:]}
        self._old = re.compile(b"(?:%s)(?![0-9])" % b"|".join(self._new))
        self._held = b""

    def part(self, data: bytes) -> bytes:
        """Holds back only an ending that may be the start of an address."""
        data = self._held + data
        starts = (size for old in self._new for size in range(1, len(old) + 1) if data.endswith(old[:size]))
        cut = len(data) - max(starts, default=0)
        self._held = data[cut:]
        return self._old.sub(lambda found: self._new[found[0]], data[:cut])

    def rest(self) -> bytes:
        return self._new.get(self._held, self._held)


_HEAD_TIMEOUT = 10
_LINGER = 2
_MAX_INTERIM = 10


async def serve(entries: Mapping[str, ActivePreview], duplex: Duplex, arrival: PreviewHandoff) -> None:
    browser = HttpPeer(duplex, server=True)
    with contextlib.suppress(OSError, h11.ProtocolError, Interrupted):
        async with asyncio.timeout(_HEAD_TIMEOUT):
            request = await browser.receive()
        if not isinstance(request, h11.Request):
            return
        if visit := find_route(entries, request, arrival):
            task = asyncio.current_task()
            assert task
            visit.entry.visits.add(task)
            try:
                await _Exchange(visit, browser, request).run()
            finally:
                visit.entry.visits.discard(task)
        else:
            await _reply(browser, request, 404, headers.guards(None), NO_PREVIEW_PAGE)
        if browser.state.their_state is h11.SEND_BODY:  # closing under an upload would lose the reply
            async with asyncio.timeout(_LINGER):
                while await duplex.read():
                    pass


async def _reply(browser: HttpPeer, request: h11.Request, status: int, more: Headers, text: str = "") -> None:
    body = text.encode()
    fields = [(b"Content-Type", b"text/html; charset=utf-8"), (b"Content-Length", b"%d" % len(body)), *more]
    data = [h11.Data(body)] * (request.method != b"HEAD")
    await browser.send(h11.Response(status_code=status, headers=fields), *data, h11.EndOfMessage())


class _Exchange:
    def __init__(self, visit: PreviewRoute, browser: HttpPeer, request: h11.Request) -> None:
        self._visit, self._browser, self._request = visit, browser, request
        self._is_upgrade = request.method == b"GET" and header(request, b"upgrade") == b"websocket"

    async def run(self) -> None:
        visit, request = self._visit, self._request
        if not visit.target.startswith(b"/"):
            await self._answer(308, more=[(b"Location", visit.prefix + b"/" + visit.target)])
        elif visit.target == REPORTS:
            await self._take_report()
        elif header(request, b"service-worker"):  # it could serve pages with no content policy, and outlast the preview
            await self._answer(403, error_page("No service workers", "A preview cannot have a service worker."))
        elif visit.prefix and request.method == b"OPTIONS" and header(request, b"access-control-request-method"):
            await self._answer(200, more=[(b"Access-Control-Allow-" + what, b"*") for what in (b"Methods", b"Headers")])
        elif header(request, b"content-length") and header(request, b"transfer-encoding"):
            await self._answer(400, error_page("Bad request", "It has both a length and a transfer encoding."))
        else:
            await self._forward()

    async def _answer(self, status: int, text: str = "", more: Headers | None = None) -> None:
        await _reply(self._browser, self._request, status, headers.guards(self._visit) + (more or []), text)

    async def _take_report(self) -> None:
        body = b""
        async with asyncio.timeout(_HEAD_TIMEOUT):
            while len(body) <= MAX_BYTES and isinstance(event := await self._browser.receive(), h11.Data):
                body += event.data
        explain(self._visit, body)
        await self._answer(200)

    async def _forward(self) -> None:
        entry = self._visit.entry
        try:
            duplex = await entry.sandbox.feature(Network).ingress.dial(entry.port)
        except SandboxError as error:
            text = error_page(error.message, error.hint, "This page tries again by itself.", retry=True)
            return await self._answer(502, text, [(b"Retry-After", b"1")])
        entry.sandbox.touch()
        with contextlib.closing(duplex):
            app = HttpPeer(duplex, server=False)
            try:
                await app.send(headers.to_app(self._visit, self._request, self._is_upgrade))
                if self._is_upgrade:
                    await self._upgrade(app)
                else:
                    await run_until(self._download(app), self._upload(app))
            except (OSError, h11.ProtocolError):
                if self._browser.state.our_state is not h11.SEND_RESPONSE:
                    raise
                message = f"The server on port {entry.port} gave no HTTP reply."
                await self._answer(
                    502, error_page(message, "See its log. For other protocols, use `jupyter sandbox expose`.")
                )

    async def _upload(self, app: HttpPeer) -> None:
        """Returns when the browser hangs up."""
        browser = self._browser
        if browser.state.they_are_waiting_for_100_continue:
            await browser.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await browser.receive(), h11.Data):
            await _offer(app, event)
        await _offer(app, h11.EndOfMessage())
        while await browser.duplex.read():
            pass

    async def _download(self, app: HttpPeer, head: h11.Response | None = None) -> None:
        final = head or await _head_of(app)
        assert isinstance(final, h11.Response)  # h11 takes a 101 only where an upgrade was asked for
        rewriter = UrlRewriter(self._visit) if is_generated(final) else None
        await self._browser.send(headers.to_browser(self._visit, self._request, final, keeps_length=not rewriter))
        while isinstance(event := await app.receive(), h11.Data):
            if data := rewriter.part(event.data) if rewriter else event.data:
                await self._browser.send(h11.Data(data))
        rest = rewriter.rest() if rewriter else b""
        await self._browser.send(*[h11.Data(rest)] * bool(rest), h11.EndOfMessage())

    async def _upgrade(self, app: HttpPeer) -> None:
        """Bytes pass unread only once the app has agreed to that."""
        browser = self._browser
        await browser.receive()
        await app.send(h11.EndOfMessage())
        head = await run_until(_head_of(app), browser.duplex.read())
        if isinstance(head, h11.Response):
            await run_until(self._download(app, head), browser.duplex.read())
            return
        await browser.send(headers.to_browser(self._visit, self._request, head, keeps_length=False))
        near, far = (PrefixedStream(peer.duplex, peer.state.trailing_data[0]) for peer in (browser, app))
        await run_until(copy_stream(far, near), copy_stream(near, far))


async def _offer(app: HttpPeer, event: h11.Event) -> None:
    """An app may answer, and close, before it has read all."""
    with contextlib.suppress(OSError):
        await app.send(event)


async def _head_of(app: HttpPeer) -> h11.Response | h11.InformationalResponse:
    for _ in range(_MAX_INTERIM):
        head = await app.receive()
        if isinstance(head, h11.Response) or (isinstance(head, h11.InformationalResponse) and head.status_code == 101):
            return head
    raise ConnectionAbortedError
