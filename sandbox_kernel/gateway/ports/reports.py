"""Explaining what a preview's content policy has blocked. The page may have made a report up."""

import contextlib
from urllib.parse import urlsplit

import msgspec

from ...policy.hosts import Endpoint, parse_host
from ...text import quoted
from .addresses import PATH_MODE
from .visit import Visit

MAX_BYTES = 64 * 1024
_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


class _Violation(msgspec.Struct, rename="kebab"):
    blocked_uri: str


class _Report(msgspec.Struct, rename="kebab"):
    csp_report: _Violation


def explain(visit: Visit, body: bytes) -> None:
    """A stranger with a public link does not get to write in the notebook."""
    entry, network = visit.entry, visit.entry.sandbox.network
    with contextlib.suppress(msgspec.DecodeError, RecursionError, ValueError):
        url = urlsplit(msgspec.json.decode(body, type=_Report).csp_report.blocked_uri)
        if entry.public or url.scheme not in _PORTS or visit.key.decode() in url.geturl():
            return
        if visit.prefix and url.netloc.encode() == visit.host:
            entry.trouble = f"The app on port {entry.port} asks for {quoted(url.path)}, which path mode cannot serve."
            network.witness.tell(f"{entry.trouble} {PATH_MODE}")
            return
        endpoint = Endpoint(parse_host(url.hostname or ""), url.port or _PORTS[url.scheme])
        if denial := network.gate.policy.check_name(endpoint):
            network.witness.refused(endpoint, denial)
        else:
            network.witness.tell(
                f"A preview did not load from {endpoint}. Reload it if that is newly allowed. "
                "A page reaches only names that allow_net lists itself, with no route, and only by HTTPS."
            )
