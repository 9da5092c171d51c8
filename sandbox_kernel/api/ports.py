"""The servers in a sandbox, and the ways to them from outside."""

from msgspec import Struct

from .messages import Addressed, Port, Request, Text
from .operation import Operation

PREVIEW_TYPE = "application/vnd.sandbox-kernel.preview+json"
"""An output that shows a preview. It holds `id` and `port`, and never an address."""


class Front(Request, kw_only=True):
    """How a browser reaches the Jupyter server that is asking."""

    scheme: Text
    host: Text
    """With its port, if it has one."""
    base_url: Text
    is_direct: bool
    """Whether nothing stands between the two, so that the server is reached under any name of this machine."""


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
    notes: list[str] = []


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
