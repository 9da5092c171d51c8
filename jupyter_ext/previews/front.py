"""How a browser reaches this server."""

from tornado.httputil import HTTPServerRequest

from sandbox_kernel.api.ports import PublicOrigin
from sandbox_kernel.client.previews import hub_route

_OF_A_PROXY = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip", "X-Scheme")


def scheme_of(request: HTTPServerRequest) -> str:
    """A caller who lies about it spoils only their own links."""
    said = request.headers.get("X-Forwarded-Proto") or request.headers.get("X-Scheme") or ""
    return "https" if "https" in (request.protocol, said.partition(",")[0].strip().lower()) else "http"


def front_of(request: HTTPServerRequest, base_url: str) -> PublicOrigin:
    is_direct = not (hub_route() or any(name in request.headers for name in _OF_A_PROXY))
    host = request.host.lower()
    return PublicOrigin(scheme=scheme_of(request), host=host, base_url=base_url, is_direct=is_direct, route=hub_route())
