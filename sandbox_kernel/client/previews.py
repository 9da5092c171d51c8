"""Carrying one request of a browser to whatever serves its preview, and the reply back."""

import asyncio
import contextlib
import os
from collections.abc import Iterable

import msgspec

from ..api.paths import RuntimePaths
from ..api.ports import NO_PREVIEW_PAGE, PREVIEW_SOCKET, PreviewHandoff
from ..policy.previews import gateway_of
from ..wire.aio import Duplex, SocketDuplex

VIA_HUB = "X-Sandbox-Preview"
"""On a request for a host of its own whose path was given a prefix, so that a Hub's proxy could route it."""
OWN_HOST = "Sec-Sandbox-Host"
"""That host, where the Hub's proxy goes by the user's domain in `Host`. No page can set a header with such a name."""


def hub_route() -> str:
    """What follows /user/ in the base URL of the Hub's server that this process runs under."""
    return os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "").partition("/user/")[2].strip("/")


def write_head(method: str, target: str, version: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"{method} {target} {version}", *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def to_gateway(browser: Duplex, key: str, arrival: PreviewHandoff, head: bytes) -> None:
    path = RuntimePaths.locate().socket_in_gateway(gateway_of(key), PREVIEW_SOCKET)
    try:
        if path is None:
            raise FileNotFoundError
        far = SocketDuplex(*await asyncio.open_unix_connection(path))
    except OSError:
        await refuse(browser)
        return
    await carry(browser, far, msgspec.json.encode(arrival) + b"\n" + head)


async def refuse(browser: Duplex, status: str = "404 Not Found", text: str = NO_PREVIEW_PAGE) -> None:
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\nContent-Length: {len(text.encode())}\r\n"
        "Content-Security-Policy: sandbox; default-src 'none'; style-src 'unsafe-inline'\r\n"
        "X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    with contextlib.suppress(OSError):
        await browser.write((head + text).encode())


async def carry(browser: Duplex, far: Duplex, first: bytes) -> None:
    """Until the far end has said all, or the browser has gone."""

    async def send() -> None:
        data = first
        with contextlib.suppress(OSError):
            while data:
                with contextlib.suppress(OSError):  # its reply may be on its way even so
                    await far.write(data)
                data = await browser.read()
        far.abort()

    sending = asyncio.create_task(send())
    try:
        with contextlib.suppress(OSError):
            while data := await far.read():
                await browser.write(data)
    finally:
        sending.cancel()
        far.abort()
