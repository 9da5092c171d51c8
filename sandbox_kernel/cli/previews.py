"""`jupyter sandbox serve-previews`: an HTTPS server for a wildcard domain of previews."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import click
import h11

from ..api.ports import PreviewHandoff, error_page
from ..client import previews as client
from ..errors import SandboxError
from ..policy import previews
from ..text import printable, quoted
from ..wire.aio import SocketDuplex
from ..wire.http import MAX_HEAD_BYTES, encode_request, parse_response
from .terminal import run

_HEAD_TIMEOUT = 10
_FILE = click.Path(exists=True, dir_okay=False)


class _Hub(NamedTuple):
    url: SplitResult
    domain_of: Callable[[str], str] | None
    """Gives a user's domain, if the Hub has one for each user."""


@click.command("serve-previews")
@click.option("--cert", type=_FILE, required=True, help="The certificate for *.DOMAIN, with its chain, as PEM.")
@click.option("--key", type=_FILE, help="The certificate's private key, unless it is in the same file.")
@click.option("--ip", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8443, show_default=True, help="The port to listen on.")
@click.option("--hub", metavar="URL", help="A JupyterHub's proxy and base URL, to serve all its users' previews.")
@click.option("--subdomain-host", metavar="URL", help="That Hub's subdomain_host, if it gives each user a domain.")
def serve_previews(cert: str, key: str | None, ip: str, port: int, hub: str | None, subdomain_host: str | None) -> None:
    """Serve previews over HTTPS, on their own domains.

    The domains are those under [previews] in sandbox.toml. This serves nothing but previews, and runs until you
    interrupt it.
    """

    async def work() -> None:
        if subdomain_host and not hub:
            raise SandboxError("bad_request", "--subdomain-host is for a Hub.", "Name the Hub's proxy with --hub.")
        domain_of = _user_domain_rule(_parse_hub_url(subdomain_host)) if subdomain_host else None
        serve = partial(_serve, _Hub(_parse_hub_url(hub), domain_of) if hub else None)
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            hint = "Give a certificate and its key as PEM, with no password."
            raise SandboxError("bad_request", printable(f"{cert} cannot be used: {error}."), hint) from None
        try:
            server = await asyncio.start_server(
                serve, ip, port, ssl=context, ssl_handshake_timeout=_HEAD_TIMEOUT, limit=MAX_HEAD_BYTES, backlog=1024
            )
        except OSError as error:
            message = printable(f"Cannot listen on {ip}, port {port}: {error.strerror}.")
            raise SandboxError("in_use", message, "Choose another --ip or --port.") from None
        click.echo(f"Serving previews on {ip}, port {server.sockets[0].getsockname()[1]}.")
        await asyncio.Event().wait()

    run(work())


def _parse_hub_url(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise SandboxError("bad_request", f"{quoted(text)} is not a Hub's URL.", "Give one such as http://127.0.0.1:8000/.")


def _user_domain_rule(subdomain_host: SplitResult) -> Callable[[str], str]:
    """Return a function that gives a user's domain, by JupyterHub's default rule."""
    try:
        from jupyterhub.utils import subdomain_hook_idna  # type: ignore[import-untyped]
    except ImportError:
        hint = "Run this in the Hub's environment, or install jupyterhub 5 or newer in this one."
        raise SandboxError("bad_request", "--subdomain-host needs JupyterHub's rule for names.", hint) from None
    return partial(subdomain_hook_idna, domain=subdomain_host.hostname, kind="user")


async def _serve(hub: _Hub | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Handle one connection: send its request to the gateway or the Hub that has the preview."""
    browser = SocketDuplex(reader, writer)
    parser = h11.Connection(h11.SERVER)
    with (
        contextlib.closing(browser),
        contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError, h11.ProtocolError),
    ):
        async with asyncio.timeout(_HEAD_TIMEOUT):
            head = await reader.readuntil(b"\r\n\r\n")
        parser.receive_data(head)
        request = parser.next_event()
        if not isinstance(request, h11.Request):
            return
        preview_host = previews.read_host(dict(request.headers).get(b"host", b"").decode("latin-1"))
        if not preview_host or not request.target.startswith(b"/") or (hub and not preview_host.route):
            await client.refuse(browser)
        elif hub:
            await _to_hub(browser, hub, preview_host, request)
        else:
            await client.to_gateway(browser, preview_host.key, PreviewHandoff("https", None), head)


async def _to_hub(browser: SocketDuplex, hub: _Hub, preview_host: previews.PreviewHost, request: h11.Request) -> None:
    """Forward a request through the Hub's proxy to the user's server.

    Only that server may answer: the Hub's own pages must never be shown on a preview's origin.
    """
    url = hub.url
    is_tls = hub.url.scheme == "https"
    try:
        reader, writer = await asyncio.open_connection(url.hostname, url.port or (443 if is_tls else 80), ssl=is_tls)
    except OSError:
        await client.refuse(browser, 502, error_page("The Hub does not answer.", "Try again later."))
        return
    prefix = f"{url.path.rstrip('/')}/user/{preview_host.route}/{previews.PATH}{preview_host.key}"
    received = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
    is_upgrade = ("upgrade", "websocket") in ((name, value.lower()) for name, value in received)
    dropped = ("x-forwarded-", "connection", client.OWN_HOST.lower())
    headers = [(name, value) for name, value in received if not name.startswith(dropped)]
    if hub.domain_of:
        headers = [(client.OWN_HOST if name == "host" else name, value) for name, value in headers]
        headers.append(("Host", hub.domain_of(unquote(preview_host.route.partition("/")[0]))))
    headers += [
        ("Connection", "Upgrade" if is_upgrade else "close"),
        ("X-Forwarded-Proto", "https"),
        (client.VIA_HUB, "1"),
    ]
    head = encode_request(request.method.decode(), prefix + request.target.decode("latin-1"), headers)
    await client.forward(browser, _PreviewOnlyStream(reader, writer, browser), head)


class _PreviewOnlyStream(SocketDuplex):
    """A stream from the Hub that passes on only a preview's response.

    When a user's server has stopped, the Hub answers in its place. The browser then gets "not found" instead.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, browser: SocketDuplex) -> None:
        super().__init__(reader, writer)
        self._browser = browser
        self._is_checked = False

    async def read(self) -> bytes:
        if self._is_checked:
            return await super().read()
        head = await self._reader.readuntil(b"\r\n\r\n")
        response = parse_response(head)
        if response.status_code == 100:
            return head
        policies = (value for name, value in response.headers if name == b"content-security-policy")
        self._is_checked = response.status_code == 101 or any(policy.startswith(b"sandbox") for policy in policies)
        if self._is_checked:
            return head
        await client.refuse(self._browser)
        return b""
