"""Which preview a request is for, and how the addresses outside and inside correspond."""

import asyncio
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

import h11

from ...api.ports import PreviewHandoff
from ...policy import previews
from ...policy.access import Principal
from ...policy.browser import content_sources
from ...policy.previews import PreviewSettings, new_key
from ...wire.http import header
from ..network.network import Network
from ..sandbox.sandbox import Sandbox

PATH_MODE = (
    "This preview has no origin of its own, so an app that needs cookies, storage or paths that begin with / will not "
    "work in it. Open Jupyter on localhost, or set `domain` under [previews] in sandbox.toml."
)


class ActivePreview:
    def __init__(self, sandbox: Sandbox, port: int, public: bool, by: Principal) -> None:
        self.sandbox, self.port, self.public, self.by = sandbox, port, public, by
        self.id = f"{sandbox.identity.id}-{secrets.token_hex(8)}"
        self.key = new_key(sandbox.identity.gateway)
        self.created = time.time()
        self.expires: float | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.sources = content_sources(sandbox.feature(Network).gate.policy)
        self.was_locked = sandbox.feature(Network).gate.policy.locked
        self.cookies: dict[bytes, None] = {}
        """Each NAME=VALUE that the app has set, for any visitor, oldest first."""
        self.visits: set[asyncio.Task[None]] = set()
        self.trouble: str | None = None
        """What the app has tried, and path mode cannot serve."""

    @property
    def settings(self) -> PreviewSettings:
        return self.sandbox.settings.preview

    def cut(self) -> int:
        """Returns how many connections it had."""
        return sum(visit.cancel() for visit in self.visits)


REPORTS = b"/.sandbox-kernel/reports"
"""The one path that is not the app's."""
_HOST = re.compile(r"([a-z0-9._-]{1,253}|\[[0-9a-f:.]{2,45}\])(:[0-9]{1,5})?")


@dataclass(frozen=True)
class PreviewRoute:
    entry: ActivePreview
    key: bytes
    scheme: bytes
    host: bytes
    prefix: bytes
    """Of every path, with no slash at its end. Empty where the preview has an origin of its own."""
    target: bytes
    """What follows that."""

    @property
    def origin(self) -> bytes:
        return b"%s://%s" % (self.scheme, self.host)

    @property
    def outside(self) -> bytes:
        return self.origin + self.prefix

    @property
    def inner_host(self) -> bytes:
        return b"localhost:%d" % self.entry.port

    @property
    def inside(self) -> bytes:
        return b"http://" + self.inner_host

    def inward(self, text: bytes) -> bytes:
        """With the app's own address in the place of the browser's, and no key."""
        if self.key not in text:
            return text
        for spell in (lambda url: url, lambda url: quote(url, "").encode()):
            text = text.replace(spell(self.outside), spell(self.inside))
        return (text.replace(self.prefix, b"") if self.prefix else text).replace(self.key, b"preview")

    def outward(self, location: bytes) -> bytes:
        """Where a redirect is to lead."""
        own = rb"(?:https?:)?//(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?::%d)%s(?=[/?#]|\Z)"
        if found := re.match(own % (self.entry.port, b"?" * (self.entry.port == 80)), location, re.IGNORECASE):
            rest = location[found.end() :]
            return self.outside + b"/" * (rest[:1] != b"/") + rest
        return self.prefix + location if re.match(rb"/(?![/\\])", location) else location


def find_route(
    entries: Mapping[str, ActivePreview], request: h11.Request, arrival: PreviewHandoff
) -> PreviewRoute | None:
    host, target = header(request, b"host").decode("latin-1"), request.target.decode("latin-1")
    if not (_HOST.fullmatch(host) and target.startswith("/")):
        return None
    if own := previews.read_host(host):
        key, prefix = own.key, ""
    elif arrival.base and (found := previews.key_in_path(target, arrival.base)):
        key, prefix = found, arrival.base + found
    else:
        return None
    entry = entries.get(key)
    if entry is None or not _is_served(entry, own, arrival.scheme):
        return None
    return PreviewRoute(
        entry, *(text.encode("latin-1") for text in (key, arrival.scheme, host, prefix, target[len(prefix) :]))
    )


def _is_served(entry: ActivePreview, own: previews.PreviewHost | None, scheme: str) -> bool:
    """A page knows its own key, and must not get to choose its site with it."""
    if own is None or own.domain == "localhost":
        return not entry.public
    domain = entry.settings.public_domain if entry.public else entry.settings.domain
    return scheme == "https" and own.domain == previews.name_of(domain or "")
