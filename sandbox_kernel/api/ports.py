"""The servers in a sandbox, and the ways to them from outside."""

from msgspec import Struct

from .messages import Addressed, Port, Request, Text
from .operation import PRIVATE, Operation

DOOR = "previews"
"""The socket in a gateway's folder that takes one line, an `Arrival`, and then one request of a browser."""


class Arrival(Struct):
    scheme: str = "http"
    base: str | None = "/"
    """What comes before a key in a path. None where only hosts of their own are served."""


class Front(Request, kw_only=True):
    """How a browser reaches the Jupyter server that is asking. With no host, the gateway serves previews itself."""

    scheme: Text = "http"
    host: Text = ""
    """With its port, if it has one."""
    base_url: Text = "/"
    is_direct: bool = True
    """Whether nothing stands between the two, so that the server is reached under any name of this machine."""
    route: Text = ""
    """On a Hub, what follows /user/ in the base URL."""


class AskPorts(Addressed, kw_only=True):
    front: Front | None = None


class MakePreview(AskPorts, kw_only=True):
    port: Port
    public: bool = False
    """Make a link that others may open. It needs `public_domain` in sandbox.toml."""
    lifetime: Text | None = None
    """A time such as 1h. By default it lasts as long as the sandbox."""


class EndPreview(Addressed, kw_only=True):
    port: Port


class OpenPreview(AskPorts, kw_only=True):
    id: Text


class Listener(Struct, kw_only=True):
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


class Opened(Struct, kw_only=True):
    preview: Preview
    sandbox: str
    has_origin: bool
    sources: list[str]
    """Where else its frame may go, as sources of a content security policy."""


class Exposed(Struct, kw_only=True):
    port: int
    host_port: int
    """On 127.0.0.1."""
    open: int
    """Connections now."""
    total: int


class Ports(Struct, kw_only=True):
    listening: list[Listener]
    previews: list[Preview]
    exposed: list[Exposed]


class Ended(Struct):
    port: int
    closed: int
    """How many connections that cut."""


PORTS = Operation("ports", AskPorts, Ports, "List what listens in a sandbox, and its previews.", guest=True, reads=True)
PREVIEW = Operation(
    "preview", MakePreview, Preview, "Show a web server of a sandbox in the browser.", guest=True, positional=("port",)
)
UNPREVIEW = Operation("unpreview", EndPreview, Ended, "End a port's previews.", guest=True, positional=("port",))
OPEN_PREVIEW = Operation("open-preview", OpenPreview, Opened, "Exchange a preview's id.", reads=True, faces=PRIVATE)
