"""The headers that pass between a browser and a previewed app, and those that are added to confine its pages.

Both directions use allowlists, since proxies invent header names for a user's identity.
"""

import re

import h11

from ...policy.browser import PAGE_RIGHTS
from ...wire.http import WEBSOCKET_UPGRADE, Headers, ResponseHead, header
from .preview import REPORTS_PATH, PreviewRoute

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


def to_app(route: PreviewRoute, request: h11.Request, is_upgrade: bool) -> h11.Request:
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


def to_browser(route: PreviewRoute, request: h11.Request, head: ResponseHead, keeps_length: bool) -> ResponseHead:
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
        status_code=head.status_code, headers=headers + guards(route, may_be_cached), reason=head.reason
    )


def guards(route: PreviewRoute | None, may_be_cached: bool = False) -> Headers:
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
