"""The headers that pass, in each direction. Both are allowlists, since proxies invent names for a user's identity."""

import re

import h11

from ...policy.browser import PAGE_RIGHTS
from ...wire.http import WEBSOCKET_UPGRADE, Headers, ResponseHead, header
from .preview import REPORTS, PreviewRoute

MAX_COOKIES = 1024
_INWARD = re.compile(
    rb"accept(-language)?|cache-control|content-(type|length|encoding|language|range|disposition)|transfer-encoding"
    rb"|if-(match|none-match|modified-since|unmodified-since|range)|last-event-id|pragma|priority|range|user-agent"
    rb"|sec-(fetch-(dest|mode|user)|websocket-(key|version|protocol|extensions))"
    rb"|x-requested-with|x-csrf-?token|rsc|next-[a-z-]+|hx-(?!current-url)[a-z-]+|turbo-frame|upload-[a-z-]+|tus-[a-z]+"
)
_OUTWARD = re.compile(
    rb"accept-ranges|allow|content-(type|length|encoding|language|range|disposition)|date|etag|last-modified"
    rb"|retry-after|server|vary|sec-websocket-(accept|protocol|extensions)|cross-origin-(opener|embedder)-policy"
    rb"|hx-[a-z-]+|upload-[a-z-]+|tus-[a-z]+|x-(?!accel-|sendfile|lighttpd-|litespeed-|reproxy-|frame-|content-|dns-|xss-)[a-z0-9-]+"
)
_XSRF = (b"x-xsrftoken", b"x-xsrf-token")
_NEVER_REWRITTEN = (b"script", b"style", b"font", b"worker")
_ATTRIBUTES = (b"path", b"expires", b"max-age", b"httponly")


def to_app(visit: PreviewRoute, request: h11.Request, is_upgrade: bool) -> h11.Request:
    cookies = _own_cookies(visit, request)
    headers = [(b"Host", visit.inner_host), *(WEBSOCKET_UPGRADE if is_upgrade else [(b"Connection", b"close")])]
    for name, value in request.headers.raw_items():
        lower = name.lower()
        if lower == b"origin":
            is_own = value.lower() == (b"null" if visit.prefix else visit.origin)
            headers.append((name, visit.inside if is_own else b"null"))
        elif (
            _INWARD.fullmatch(lower)
            or (lower in _XSRF and value in (value.strip(b'"') for value in cookies.values()))
            or (lower == b"accept-encoding" and header(request, b"sec-fetch-dest") in _NEVER_REWRITTEN)
        ):
            headers.append((name, visit.inward(value)))
    if cookies:
        headers.append((b"Cookie", b"; ".join(b"=".join(pair) for pair in cookies.items())))
    return h11.Request(method=request.method, target=visit.inward(visit.target), headers=headers)


def to_browser(visit: PreviewRoute, request: h11.Request, head: ResponseHead, keeps_length: bool) -> ResponseHead:
    headers = []
    for name, value in head.headers.raw_items():
        lower = name.lower()
        if lower in (b"location", b"content-location"):
            headers.append((name, visit.outward(value)))
        elif lower == b"set-cookie":
            if not visit.prefix and (cookie := _cookie(visit, value, bool(header(request, b"sec-fetch-mode")))):
                headers.append((name, cookie))
        elif lower == b"content-length":
            headers += [(name, value)] * (keeps_length and not header(head, b"transfer-encoding"))
        elif _OUTWARD.fullmatch(lower):
            headers.append((name, value))
    if isinstance(head, h11.InformationalResponse):
        return h11.InformationalResponse(
            status_code=101, headers=[*headers, *WEBSOCKET_UPGRADE], reason=b"Switching Protocols"
        )
    is_kept = b"no-store" not in header(head, b"cache-control")
    return h11.Response(status_code=head.status_code, headers=headers + guards(visit, is_kept), reason=head.reason)


def guards(visit: PreviewRoute | None, may_be_kept: bool = False) -> Headers:
    """What every reply has. A browser must ask each time, so that a preview that has ended is gone."""
    headers = [
        (
            b"Content-Security-Policy",
            _policy(visit) if visit else b"sandbox; default-src 'none'; style-src 'unsafe-inline'",
        ),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"X-DNS-Prefetch-Control", b"off"),
        (b"X-Robots-Tag", b"noindex"),
        (b"X-Accel-Buffering", b"no"),
        (b"Referrer-Policy", b"no-referrer"),
        (b"Cache-Control", b"private, no-cache" if may_be_kept else b"no-store"),
        (b"Connection", b"close"),
    ]
    if visit and visit.prefix:  # to a page with no origin, its own server is a stranger
        headers += [(b"Access-Control-Allow-Origin", b"*"), (b"Access-Control-Expose-Headers", b"*")]
    return headers


def _policy(visit: PreviewRoute) -> bytes:
    place = (visit.host + visit.prefix).decode("latin-1")
    own = " ".join(f"{scheme}://{place}/" for scheme in ("http", "https", "ws", "wss")) if visit.prefix else "'self'"
    remote = " ".join(visit.entry.sources)
    return (
        f"sandbox {PAGE_RIGHTS}{' allow-same-origin' * (not visit.prefix)}; "
        f"default-src {own} 'unsafe-inline' 'unsafe-eval' data: blob: {remote} {remote.replace('https:', 'wss:')}; "
        f"form-action {own} {remote}; base-uri {own}; object-src 'none'; "
        f"report-uri {(visit.prefix + REPORTS).decode('latin-1')}"
    ).encode("latin-1")


def _own_cookies(visit: PreviewRoute, request: h11.Request) -> dict[bytes, bytes]:
    """Only those that the app has set, to the letter. No other can be told from one of Jupyter's."""
    sent = (pair.strip() for name, value in request.headers if name == b"cookie" for pair in value.split(b";"))
    return {name: value for name, _, value in (pair.partition(b"=") for pair in sent if pair in visit.entry.cookies)}


def _cookie(visit: PreviewRoute, written: bytes, for_a_browser: bool) -> bytes | None:
    """For this host alone. In a frame it is a third party's, which browsers keep only if it is partitioned."""
    pair, *attributes = (part.strip() for part in written.split(b";"))
    if b"=" not in pair or len(pair) > 4096:
        return None
    known = visit.entry.cookies
    known.pop(pair, None)
    known[pair] = None
    if len(known) > MAX_COOKIES:
        del known[next(iter(known))]
    kept = [part for part in attributes if part.partition(b"=")[0].strip().lower() in _ATTRIBUTES]
    return b"; ".join([pair, *kept, *[b"SameSite=None; Secure; Partitioned"] * for_a_browser])
