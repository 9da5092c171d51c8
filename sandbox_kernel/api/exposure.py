"""Raw connections to a sandbox's ports."""

from .messages import Addressed, Port
from .operation import Operation
from .ports import Ended, Exposed


class AtPort(Addressed, kw_only=True):
    port: Port
    """On the sandbox's loopback."""


class Expose(AtPort, kw_only=True):
    host_port: Port | None = None
    """On this machine's 127.0.0.1. A free one by default."""


EXPOSE = Operation("expose", Expose, Exposed, "Let this machine's programs reach a TCP port.", positional=("port",))
UNEXPOSE = Operation("unexpose", AtPort, Ended, "Stop exposing a port, and cut its connections.", positional=("port",))
