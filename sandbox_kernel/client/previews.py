"""Passing one request of a browser to the gateway that serves its preview, and the response back."""

import asyncio
import contextlib
import os

import msgspec

from ..api.paths import RuntimePaths
from ..api.ports import NO_PREVIEW_PAGE, PREVIEW_SOCKET, PreviewHandoff
from ..policy.previews import gateway_of
from ..wire.aio import Duplex, SocketDuplex
from ..wire.http import encode_response

VIA_HUB = "X-Sandbox-Preview"
"""A header on a request for a preview's own host. It says that the path was given a prefix for a Hub's proxy."""
OWN_HOST = "Sec-Sandbox-Host"
"""A header with the preview's host, for when `Host` must be the user's domain. No page can set a `Sec-` header."""


def hub_route() -> str:
    """Return what follows /user/ in the base URL of this process's Hub server, or "" outside a Hub."""
    return os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "").partition("/user/")[2].strip("/")


async def to_gateway(browser: Duplex, key: str, handoff: PreviewHandoff, head: bytes) -> None:
    """Pass a request to the gateway that the preview's `key` names, or answer 404 if it has gone."""
    path = RuntimePaths.locate().socket_in_gateway(gateway_of(key), PREVIEW_SOCKET)
    upstream = None
    if path is not None:
        with contextlib.suppress(OSError):
            upstream = SocketDuplex(*await asyncio.open_unix_connection(path))
    if upstream is None:
        await refuse(browser)
        return
    await forward(browser, upstream, msgspec.json.encode(handoff) + b"\n" + head)


async def refuse(browser: Duplex, status: int = 404, page: str = NO_PREVIEW_PAGE) -> None:
    """Answer with an error page."""
    headers = [
        ("Content-Type", "text/html; charset=utf-8"),
        ("Content-Security-Policy", "sandbox; default-src 'none'; style-src 'unsafe-inline'"),
        ("X-Content-Type-Options", "nosniff"),
        ("Cache-Control", "no-store"),
        ("Connection", "close"),
    ]
    with contextlib.suppress(OSError):
        await browser.write(encode_response(status, headers, page.encode()))


async def forward(browser: Duplex, upstream: Duplex, first_bytes: bytes) -> None:
    """Send `first_bytes` upstream, then copy both ways until upstream has finished or the browser has gone."""

    async def send() -> None:
        data = first_bytes
        with contextlib.suppress(OSError):
            while data:
                with contextlib.suppress(OSError):  # the response may still be on its way
                    await upstream.write(data)
                data = await browser.read()
        upstream.abort()

    sending = asyncio.create_task(send())
    try:
        with contextlib.suppress(OSError):
            while data := await upstream.read():
                await browser.write(data)
    finally:
        sending.cancel()
        upstream.abort()
