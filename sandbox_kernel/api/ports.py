"""The servers in a sandbox, and the ways to them from outside."""

from html import escape

from msgspec import Struct

from .messages import Addressed, Nothing, Port, Request, Text
from .operation import PRIVATE, Operation

_STYLE = (
    ":root{color-scheme:light dark}body{font:14px/1.5 system-ui,sans-serif;max-width:36em;margin:18vh auto 0;"
    "padding:0 1.5em}h1{font-size:1.25em}p{opacity:.75}"
)


def error_page(title: str, *paragraphs: str, retry: bool = False) -> str:
    refresh = '<meta http-equiv="refresh" content="1">' * retry
    body = "".join("<p>" + _with_code(escape(text)) + "</p>" for text in paragraphs)
    head = f'<meta charset="utf-8">{refresh}<title>{escape(title)}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{escape(title)}</h1>{body}'


def _with_code(text: str) -> str:
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(text.split("`")))


NO_PREVIEW_PAGE = error_page(
    "There is no such preview.",
    "It has been ended, its time is up, or its sandbox has gone. Run `%sandbox preview PORT` for a new one.",
)


PREVIEW_SOCKET = "previews"
"""The socket in a gateway's folder that takes one line, an `PreviewHandoff`, and then one request of a browser."""


class PreviewHandoff(Struct):
    scheme: str = "http"
    base: str | None = "/"
    """What comes before a key in a path. None where only hosts of their own are served."""


class PublicOrigin(Request, kw_only=True):
    """How a browser reaches the Jupyter server that is asking. With no host, the gateway serves previews itself."""

    scheme: Text = "http"
    host: Text = ""
    """With its port, if it has one."""
    base_url: Text = "/"
    is_direct: bool = True
    """Whether nothing stands between the two, so that the server is reached under any name of this machine."""
    route: Text = ""
    """On a Hub, what follows /user/ in the base URL."""


class ListPorts(Addressed, kw_only=True):
    front: PublicOrigin | None = None


class MakePreview(ListPorts, kw_only=True):
    port: Port
    public: bool = False
    """Make a link that others may open. It needs `public_domain` in sandbox.toml."""
    lifetime: Text | None = None
    """A time such as 1h. By default it lasts as long as the sandbox."""


class EndPreview(Addressed, kw_only=True):
    port: Port


class OpenPreview(ListPorts, kw_only=True):
    id: Text


class ListeningPort(Struct, kw_only=True):
    port: int
    address: str
    pid: int | None
    command: str
    """These are the sandbox's own word."""


class Preview(Struct, kw_only=True):
    id: str
    """Safe to show: only a logged-in user can exchange it, at `sandbox/open/ID` below Jupyter's base URL."""
    port: int
    public: bool
    by: str
    created: float
    expires: float | None
    url: str | None
    """Whoever has it can open the preview. Code in a sandbox is never told it."""
    path_url: str | None
    """The same in path mode, for programs that cannot look up names under localhost. A public link has none."""
    notes: list[str]


class OpenedPreview(Struct, kw_only=True):
    preview: Preview
    sandbox: str
    has_origin: bool
    sources: list[str]
    """Where else its frame may go, as sources of a content security policy."""


class ExposedPort(Struct, kw_only=True):
    port: int
    host_port: int
    """On 127.0.0.1."""
    open: int
    """Connections now."""
    total: int


class Ports(Struct, kw_only=True):
    listening: list[ListeningPort]
    previews: list[Preview]
    exposed: list[ExposedPort]


class ClosedPort(Struct):
    port: int
    closed: int
    """How many connections that cut."""


PORTS = Operation(
    "ports", ListPorts, Ports, "List what listens in a sandbox, and its previews.", guest=True, reads=True
)
PREVIEW = Operation(
    "preview", MakePreview, Preview, "Show a web server of a sandbox in the browser.", guest=True, positional=("port",)
)
UNPREVIEW = Operation("unpreview", EndPreview, ClosedPort, "End a port's previews.", guest=True, positional=("port",))
OPEN_PREVIEW = Operation(
    "open-preview", OpenPreview, OpenedPreview, "Exchange a preview's id.", reads=True, faces=PRIVATE
)


class PortRequest(Addressed, kw_only=True):
    port: Port
    """On the sandbox's loopback."""


class Expose(PortRequest, kw_only=True):
    host_port: Port | None = None
    """On this machine's 127.0.0.1. A free one by default."""


EXPOSE = Operation("expose", Expose, ExposedPort, "Let this machine's programs reach a TCP port.", positional=("port",))
UNEXPOSE = Operation(
    "unexpose", PortRequest, ClosedPort, "Stop exposing a port, and cut its connections.", positional=("port",)
)


# `ready` means that the port has answered. Its bytes come as `stdout`, and an empty one is their end.
TUNNEL = Operation("tunnel", PortRequest, Nothing, "Carry one connection to a port.", faces=PRIVATE)
