"""Passes one request from a browser to a previewed app in the guest, and streams the reply back.

Headers pass by an allowlist in both directions, since proxies invent header names for a user's identity. Others are
added to confine the app's pages.
"""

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
from ...policy.browser import PAGE_RIGHTS
from ...policy.hosts import Endpoint, parse_host
from ...text import quoted
from ...wire.aio import Duplex, copy_stream
from ...wire.http import WEBSOCKET_UPGRADE, Headers, HttpPeer, ResponseHead, header
from ..network.network import Network
from ..sandbox.notices import CONNECTIONS
from .preview import PATH_MODE, REPORTS_PATH, ActivePreview, PreviewRoute, find_route

_MAX_REPORT_BYTES = 64 * 1024
_HEAD_TIMEOUT = 10
_LINGER_SECONDS = 2
_MAX_INTERIM_REPLIES = 10
_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}
_REWRITTEN_TYPES = (b"text/html", b"application/json", b"text/event-stream")
_FILE_HEADERS = (b"last-modified", b"content-disposition", b"content-range", b"content-encoding")

MAX_COOKIES = 1024
_REQUEST_HEADERS = re.compile(
    rb"accept(-language)?|cache-control|content-(type|length|encoding|language|range|disposition)|transfer-encoding"
    rb"|if-(match|none-match|modified-since|unmodified-since|range)|last-event-id|pragma|priority|range|user-agent"
    rb"|sec-(fetch-(dest|mode|user)|websocket-(key|version|protocol|extensions))"
    rb"|x-requested-with|x-csrf-?token|rsc|next-[a-z-]+|hx-(?!current-url)[a-z-]+|turbo-frame|upload-[a-z-]+|tus-[a-z]+"
)
_RESPONSE_HEADERS = re.compile(
    rb"accept-ranges|allow|content-(type|length|encoding|language|range|disposition)|date|etag|last-modified"
    rb"|retry-after|server|vary|sec-websocket-(accept|protocol|extensions)|cross-origin-(opener|embedder)-policy"
    rb"|hx-[a-z-]+|upload-[a-z-]+|tus-[a-z]+|x-(?!accel-|sendfile|lighttpd-|litespeed-|reproxy-|frame-|content-|dns-|xss-)[a-z0-9-]+"
)
_XSRF = (b"x-xsrftoken", b"x-xsrf-token")
_NEVER_REWRITTEN = (b"script", b"style", b"font", b"worker")
_COOKIE_ATTRIBUTES = (b"path", b"expires", b"max-age", b"httponly")


class _Violation(msgspec.Struct, rename="kebab"):
    blocked_uri: str


class _Report(msgspec.Struct, rename="kebab"):
    csp_report: _Violation


def _explain_violation(route: PreviewRoute, body: bytes) -> None:
    """Tell the user what a page's content security policy has blocked.

    Reports for a public preview are ignored, so that a stranger cannot write in the notebook.
    """
    preview = route.preview
    network = preview.sandbox.feature(Network)
    with contextlib.suppress(msgspec.DecodeError, RecursionError, ValueError):
        url = urlsplit(msgspec.json.decode(body, type=_Report).csp_report.blocked_uri)
        if preview.public or url.scheme not in _DEFAULT_PORTS or route.key.decode() in url.geturl():
            return
        if route.prefix and url.netloc.encode() == route.host:
            preview.path_mode_problem = (
                f"The app on port {preview.port} asks for {quoted(url.path)}, which path mode cannot serve."
            )
            preview.sandbox.notices.show(f"{preview.path_mode_problem} {PATH_MODE}", CONNECTIONS)
            return
        endpoint = Endpoint(parse_host(url.hostname or ""), url.port or _DEFAULT_PORTS[url.scheme])
        if denial := network.gate.policy.check_name(endpoint):
            network.observer.refused(endpoint, denial)
        else:
            preview.sandbox.notices.show(
                f"A preview did not load from {endpoint}. Reload it if that is newly allowed. "
                "A page reaches only names that allow_net lists itself, with no route, and only by HTTPS.",
                CONNECTIONS,
            )


def _is_generated(head: h11.Response) -> bool:
    """Return whether a reply is text that the app generated. Only that is rewritten: a file is passed unchanged."""
    kind = header(head, b"content-type").partition(b";")[0].strip()
    return kind in _REWRITTEN_TYPES and not any(header(head, name) for name in _FILE_HEADERS)


class UrlRewriter:
    """Replaces the app's own URL with the browser's, in a body that arrives in pieces."""

    def __init__(self, route: PreviewRoute) -> None:
        self._replacements = {
            route.app_url: route.browser_url,
            b"ws://" + route.app_host: b"ws" + route.browser_url[4:],
        }
        self._pattern = re.compile(b"(?:%s)(?![0-9])" % b"|".join(self._replacements))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Take the next piece, and return what can be sent. Only an ending that may start a URL is held back."""
        data = self._held + data
        starts = (size for old in self._replacements for size in range(1, len(old) + 1) if data.endswith(old[:size]))
        cut = len(data) - max(starts, default=0)
        self._held = data[cut:]
        return self._pattern.sub(lambda found: self._replacements[found[0]], data[:cut])

    def flush(self) -> bytes:
        """Return what was held back, at the end of the body."""
        return self._replacements.get(self._held, self._held)


async def serve(active: Mapping[str, ActivePreview], duplex: Duplex, handoff: PreviewHandoff) -> None:
    """Answer one request on a browser's connection. `active` holds the previews by key. The caller closes it."""
    browser = HttpPeer(duplex, server=True)
    with contextlib.suppress(OSError, h11.ProtocolError, Interrupted):
        async with asyncio.timeout(_HEAD_TIMEOUT):
            request = await browser.receive()
        if not isinstance(request, h11.Request):
            return
        if route := find_route(active, request, handoff):
            task = asyncio.current_task()
            assert task
            route.preview.requests.add(task)
            try:
                await _Exchange(route, browser, request).run()
            finally:
                route.preview.requests.discard(task)
        else:
            await _reply(browser, request, 404, _guards(None), NO_PREVIEW_PAGE)
        if browser.state.their_state is h11.SEND_BODY:  # closing during an upload would lose the reply
            async with asyncio.timeout(_LINGER_SECONDS):
                while await duplex.read():
                    pass


async def _reply(browser: HttpPeer, request: h11.Request, status: int, extra: Headers, text: str = "") -> None:
    body = text.encode()
    fields = [(b"Content-Type", b"text/html; charset=utf-8"), (b"Content-Length", b"%d" % len(body)), *extra]
    data = [] if request.method == b"HEAD" else [h11.Data(body)]
    await browser.send(h11.Response(status_code=status, headers=fields), *data, h11.EndOfMessage())


class _Exchange:
    """One request to a preview, and its reply."""

    def __init__(self, route: PreviewRoute, browser: HttpPeer, request: h11.Request) -> None:
        self._route = route
        self._browser = browser
        self._request = request
        self._is_upgrade = request.method == b"GET" and header(request, b"upgrade") == b"websocket"

    async def run(self) -> None:
        route = self._route
        request = self._request
        if not route.target.startswith(b"/"):
            await self._answer(308, extra=[(b"Location", route.prefix + b"/" + route.target)])
        elif route.target == REPORTS_PATH:
            await self._receive_report()
        elif header(request, b"service-worker"):  # it could serve pages with no content policy, and outlast the preview
            await self._answer(403, error_page("No service workers", "A preview cannot have a service worker."))
        elif route.prefix and request.method == b"OPTIONS" and header(request, b"access-control-request-method"):
            await self._answer(
                200, extra=[(b"Access-Control-Allow-" + what, b"*") for what in (b"Methods", b"Headers")]
            )
        elif header(request, b"content-length") and header(request, b"transfer-encoding"):
            await self._answer(400, error_page("Bad request", "It has both a length and a transfer encoding."))
        else:
            await self._forward()

    async def _answer(self, status: int, text: str = "", extra: Headers | None = None) -> None:
        await _reply(self._browser, self._request, status, _guards(self._route) + (extra or []), text)

    async def _receive_report(self) -> None:
        body = b""
        async with asyncio.timeout(_HEAD_TIMEOUT):
            while len(body) <= _MAX_REPORT_BYTES and isinstance(event := await self._browser.receive(), h11.Data):
                body += event.data
        _explain_violation(self._route, body)
        await self._answer(200)

    async def _forward(self) -> None:
        preview = self._route.preview
        try:
            duplex = await preview.sandbox.feature(Network).ingress.dial(preview.port)
        except SandboxError as error:
            text = error_page(error.message, error.hint, "This page tries again by itself.", retry=True)
            return await self._answer(502, text, [(b"Retry-After", b"1")])
        preview.sandbox.touch()
        with contextlib.closing(duplex):
            app = HttpPeer(duplex, server=False)
            try:
                await app.send(_request_to_app(self._route, self._request, self._is_upgrade))
                if self._is_upgrade:
                    await self._upgrade(app)
                else:
                    await run_until(self._download(app), self._upload(app))
            except (OSError, h11.ProtocolError):
                if self._browser.state.our_state is not h11.SEND_RESPONSE:
                    raise
                message = f"The server on port {preview.port} gave no HTTP reply."
                await self._answer(
                    502, error_page(message, "See its log. For other protocols, use `jupyter sandbox expose`.")
                )

    async def _upload(self, app: HttpPeer) -> None:
        """Send the request's body, and return only when the browser disconnects."""
        browser = self._browser
        await browser.send_continue()
        while isinstance(event := await browser.receive(), h11.Data):
            await _send_if_open(app, event)
        await _send_if_open(app, h11.EndOfMessage())
        while await browser.duplex.read():
            pass

    async def _download(self, app: HttpPeer, head: h11.Response | None = None) -> None:
        final = head or await _read_head(app)
        assert isinstance(final, h11.Response)  # h11 accepts a 101 only if an upgrade was asked for
        rewriter = UrlRewriter(self._route) if _is_generated(final) else None
        await self._browser.send(_head_to_browser(self._route, self._request, final, keeps_length=not rewriter))
        while isinstance(event := await app.receive(), h11.Data):
            data = rewriter.feed(event.data) if rewriter else event.data
            if data:
                await self._browser.send(h11.Data(data))
        if rewriter and (rest := rewriter.flush()):
            await self._browser.send(h11.Data(rest))
        await self._browser.send(h11.EndOfMessage())

    async def _upgrade(self, app: HttpPeer) -> None:
        """Pass on a WebSocket handshake. Raw bytes are copied only after the app has answered with a 101."""
        browser = self._browser
        await browser.receive()
        await app.send(h11.EndOfMessage())
        head = await run_until(_read_head(app), browser.duplex.read())
        if isinstance(head, h11.Response):
            await run_until(self._download(app, head), browser.duplex.read())
            return
        await browser.send(_head_to_browser(self._route, self._request, head, keeps_length=False))
        browser_stream = browser.detach()
        app_stream = app.detach()
        await run_until(copy_stream(app_stream, browser_stream), copy_stream(browser_stream, app_stream))


async def _send_if_open(app: HttpPeer, event: h11.Event) -> None:
    """Send an event, and ignore a failure: an app may answer and close before it has read the whole request."""
    with contextlib.suppress(OSError):
        await app.send(event)


async def _read_head(app: HttpPeer) -> h11.Response | h11.InformationalResponse:
    """Read the app's final reply or its 101, and skip other interim replies."""
    for _ in range(_MAX_INTERIM_REPLIES):
        head = await app.receive()
        if isinstance(head, h11.Response) or (isinstance(head, h11.InformationalResponse) and head.status_code == 101):
            return head
    raise ConnectionAbortedError


def _request_to_app(route: PreviewRoute, request: h11.Request, is_upgrade: bool) -> h11.Request:
    """Return the request to send to the app."""
    cookies = _app_cookies(route, request)
    headers = [(b"Host", route.app_host), *(WEBSOCKET_UPGRADE if is_upgrade else [(b"Connection", b"close")])]
    for name, value in request.headers.raw_items():
        lower = name.lower()
        if lower == b"origin":
            is_own = value.lower() == (b"null" if route.prefix else route.origin)
            headers.append((name, route.app_url if is_own else b"null"))
        elif (
            _REQUEST_HEADERS.fullmatch(lower)
            or (lower in _XSRF and value in (value.strip(b'"') for value in cookies.values()))
            or (lower == b"accept-encoding" and header(request, b"sec-fetch-dest") in _NEVER_REWRITTEN)
        ):
            headers.append((name, route.to_app_address(value)))
    if cookies:
        headers.append((b"Cookie", b"; ".join(b"=".join(pair) for pair in cookies.items())))
    return h11.Request(method=request.method, target=route.to_app_address(route.target), headers=headers)


def _head_to_browser(route: PreviewRoute, request: h11.Request, head: ResponseHead, keeps_length: bool) -> ResponseHead:
    """Return the reply's head to send to the browser. `keeps_length` says that the body is not changed."""
    headers = []
    for name, value in head.headers.raw_items():
        lower = name.lower()
        if lower in (b"location", b"content-location"):
            headers.append((name, route.to_browser_address(value)))
        elif lower == b"set-cookie":
            if not route.prefix and (cookie := _accept_cookie(route, value, bool(header(request, b"sec-fetch-mode")))):
                headers.append((name, cookie))
        elif lower == b"content-length":
            if keeps_length and not header(head, b"transfer-encoding"):
                headers.append((name, value))
        elif _RESPONSE_HEADERS.fullmatch(lower):
            headers.append((name, value))
    if isinstance(head, h11.InformationalResponse):
        return h11.InformationalResponse(
            status_code=101, headers=[*headers, *WEBSOCKET_UPGRADE], reason=b"Switching Protocols"
        )
    may_be_cached = b"no-store" not in header(head, b"cache-control")
    return h11.Response(
        status_code=head.status_code, headers=headers + _guards(route, may_be_cached), reason=head.reason
    )


def _guards(route: PreviewRoute | None, may_be_cached: bool = False) -> Headers:
    """Return the security headers for any reply. A browser must revalidate, so that an ended preview is gone."""
    headers = [
        (
            b"Content-Security-Policy",
            _content_security_policy(route) if route else b"sandbox; default-src 'none'; style-src 'unsafe-inline'",
        ),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"X-DNS-Prefetch-Control", b"off"),
        (b"X-Robots-Tag", b"noindex"),
        (b"X-Accel-Buffering", b"no"),
        (b"Referrer-Policy", b"no-referrer"),
        (b"Cache-Control", b"private, no-cache" if may_be_cached else b"no-store"),
        (b"Connection", b"close"),
    ]
    if route and route.prefix:  # for a page with no origin, even its own server is cross-origin
        headers += [(b"Access-Control-Allow-Origin", b"*"), (b"Access-Control-Expose-Headers", b"*")]
    return headers


def _content_security_policy(route: PreviewRoute) -> bytes:
    place = (route.host + route.prefix).decode("latin-1")
    own = " ".join(f"{scheme}://{place}/" for scheme in ("http", "https", "ws", "wss")) if route.prefix else "'self'"
    remote = " ".join(route.preview.sources)
    rights = PAGE_RIGHTS if route.prefix else f"{PAGE_RIGHTS} allow-same-origin"
    return (
        f"sandbox {rights}; "
        f"default-src {own} 'unsafe-inline' 'unsafe-eval' data: blob: {remote} {remote.replace('https:', 'wss:')}; "
        f"form-action {own} {remote}; base-uri {own}; object-src 'none'; "
        f"report-uri {(route.prefix + REPORTS_PATH).decode('latin-1')}"
    ).encode("latin-1")


def _app_cookies(route: PreviewRoute, request: h11.Request) -> dict[bytes, bytes]:
    """Return the request's cookies that the app itself set, with the same values. Any other may be Jupyter's."""
    sent = (pair.strip() for name, value in request.headers if name == b"cookie" for pair in value.split(b";"))
    return {name: value for name, _, value in (pair.partition(b"=") for pair in sent if pair in route.preview.cookies)}


def _accept_cookie(route: PreviewRoute, written: bytes, for_a_browser: bool) -> bytes | None:
    """Remember a cookie that the app sets, and return its Set-Cookie value, limited to this host.

    In a frame it is a third-party cookie, which browsers keep only if it is partitioned.
    """
    pair, *attributes = (part.strip() for part in written.split(b";"))
    if b"=" not in pair or len(pair) > 4096:
        return None
    known = route.preview.cookies
    known.pop(pair, None)
    known[pair] = None
    if len(known) > MAX_COOKIES:
        del known[next(iter(known))]
    kept = [part for part in attributes if part.partition(b"=")[0].strip().lower() in _COOKIE_ATTRIBUTES]
    if for_a_browser:
        kept.append(b"SameSite=None; Secure; Partitioned")
    return b"; ".join([pair, *kept])
