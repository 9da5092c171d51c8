"""The host names under which linked sandboxes reach each other. Nothing else is ever reached under them."""

from .hosts import Host, parse_host

SUFFIX = ".sandbox.internal"
MAX_PORTS = 32
"""From one sandbox to another. The guest's name server listens on no more for one name."""


def is_link(host: Host) -> bool:
    return isinstance(host, str) and host.endswith(SUFFIX)


def host_for(name: str, id: str) -> str:
    """The child `a` of `box` is named `box:a`, and is at a.box.sandbox.internal."""
    try:
        return str(parse_host(".".join(reversed(name.split(":"))) + SUFFIX))
    except ValueError:
        return id + SUFFIX
