"""The operations on a sandbox's servers: previews in a browser, and ports that are forwarded to this machine."""

from html import escape

from msgspec import Struct

from .messages import Addressed, Nothing, Port, Request, Text
from .operation import PRIVATE, Operation

_STYLE = (
    ":root{color-scheme:light dark}body{font:14px/1.5 system-ui,sans-serif;max-width:36em;margin:18vh auto 0;"
    "padding:0 1.5em}h1{font-size:1.25em}p{opacity:.75}"
)


def error_page(title: str, *paragraphs: str, retry: bool = False) -> str:
    """Build the HTML page that is shown instead of a preview. With `retry`, it reloads itself every second."""
    refresh = '<meta http-equiv="refresh" content="1">' if retry else ""
    body = "".join("<p>" + _with_code(escape(text)) + "</p>" for text in paragraphs)
    head = f'<meta charset="utf-8">{refresh}<title>{escape(title)}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{escape(title)}</h1>{body}'


def _with_code(text: str) -> str:
    """Turn each span between backticks into a code element."""
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(text.split("`")))


NO_PREVIEW_PAGE = error_page(
    "There is no such preview.",
    "It has been ended, its time is up, or its sandbox has gone. Run `%sandbox preview PORT` for a new one.",
)


PREVIEW_SOCKET = "previews"
"""The name of a socket in a gateway's folder. It takes a `PreviewHandoff` on one line, and then a browser's request."""


class PreviewHandoff(Struct):
    """What a Jupyter server tells the gateway as it hands over a browser's connection."""

    scheme: str = "http"
    base: str | None = "/"
    """The start of the path, before the preview's key. None if previews are served only under their own host names."""


class PublicOrigin(Request, kw_only=True):
    """How a browser reaches the Jupyter server that calls. With no host, the gateway serves previews itself."""

    scheme: Text = "http"
    host: Text = ""
    """The server's host name, with its port if it has one."""
    base_url: Text = "/"
    is_direct: bool = True
    """True if there is no proxy in front of the server, so that any name of this machine reaches it."""
    route: Text = ""
    """On a Hub, the part of the base URL after /user/."""


class ListPorts(Addressed, kw_only=True):
    front: PublicOrigin | None = None


class MakePreview(ListPorts, kw_only=True):
    port: Port
    """The port that the web server listens on in the sandbox."""
    public: bool = False
    """Make a public URL that other people can open. This needs `public_domain` in sandbox.toml."""
    lifetime: Text | None = None
    """How long the preview lasts, such as 1h. By default it lasts as long as the sandbox."""


class EndPreview(Addressed, kw_only=True):
    port: Port
    """The port whose previews to end."""


class OpenPreview(ListPorts, kw_only=True):
    id: Text


class ListeningPort(Struct, kw_only=True):
    """A port that a process in the sandbox listens on. The sandbox reports these values, and nothing checks them."""

    port: int
    address: str
    pid: int | None
    command: str


class Preview(Struct, kw_only=True):
    """A way for a browser to open one web server of a sandbox."""

    id: str
    """The preview's id, which is safe to show. Only a logged-in user can exchange it for the URL, at
    `sandbox/open/ID` below Jupyter's base URL."""
    port: int
    public: bool
    by: str
    created: float
    expires: float | None
    url: str | None
    """The preview's URL. Anybody who has it can open the preview, so sandboxed code is never given it."""
    path_url: str | None
    """The URL in path mode, for programs that cannot look up names under localhost. A public preview has none."""
    notes: list[str]


class OpenedPreview(Struct, kw_only=True):
    preview: Preview
    sandbox: str
    has_origin: bool
    sources: list[str]
    """The other places that the preview's frame may load from, as sources of a content security policy."""


class ExposedPort(Struct, kw_only=True):
    """A sandbox's port that is forwarded to this machine."""

    port: int
    host_port: int
    """The port on this machine's 127.0.0.1."""
    open: int
    """How many connections are open."""
    total: int
    """How many connections there have been."""


class Ports(Struct, kw_only=True):
    listening: list[ListeningPort]
    previews: list[Preview]
    exposed: list[ExposedPort]


class ClosedPort(Struct):
    port: int
    closed: int
    """How many connections were closed."""


PORTS = Operation("ports", ListPorts, Ports, "List a sandbox's listening ports and previews.", guest=True, reads=True)
PREVIEW = Operation(
    "preview", MakePreview, Preview, "Show a web server of a sandbox in the browser.", guest=True, positional=("port",)
)
UNPREVIEW = Operation("unpreview", EndPreview, ClosedPort, "End a port's previews.", guest=True, positional=("port",))
OPEN_PREVIEW = Operation(
    "open-preview", OpenPreview, OpenedPreview, "Exchange a preview's id for its URL.", reads=True, faces=PRIVATE
)


class PortRequest(Addressed, kw_only=True):
    port: Port
    """The port on the sandbox's loopback interface."""


class Expose(PortRequest, kw_only=True):
    host_port: Port | None = None
    """The port to listen on at this machine's 127.0.0.1. The default is any free port."""


EXPOSE = Operation("expose", Expose, ExposedPort, "Let this machine's programs reach a TCP port.", positional=("port",))
UNEXPOSE = Operation(
    "unexpose", PortRequest, ClosedPort, "Stop exposing a port, and close its connections.", positional=("port",)
)


# `ready` means that the port has answered. Its bytes come as `stdout` events, and an empty event ends them.
TUNNEL = Operation("tunnel", PortRequest, Nothing, "Carry one connection to a port.", faces=PRIVATE)
