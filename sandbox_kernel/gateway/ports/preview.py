"""An open preview, finding the preview that a request is for, and translating between its URLs and the app's.

A preview either has an origin of its own, with its key in the host name, or is in path mode, with its key in the path.
"""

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
REPORTS_PATH = b"/.sandbox-kernel/reports"
"""Where browsers send reports of content security policy violations. It is the only path that is not the app's."""
_HOST = re.compile(r"([a-z0-9._-]{1,253}|\[[0-9a-f:.]{2,45}\])(:[0-9]{1,5})?")


class ActivePreview:
    """A preview of one port. Anyone who knows `key` can open it; `id` only names it in the API."""

    def __init__(self, sandbox: Sandbox, port: int, public: bool, by: Principal) -> None:
        self.sandbox = sandbox
        self.port = port
        self.public = public
        self.by = by
        self.id = f"{sandbox.identity.id}-{secrets.token_hex(8)}"
        self.key = new_key(sandbox.identity.gateway)
        self.created = time.time()
        self.expires: float | None = None
        self.timer: asyncio.TimerHandle | None = None
        policy = sandbox.feature(Network).gate.policy
        self.sources = content_sources(policy)
        self.was_locked = policy.locked
        self.cookies: dict[bytes, None] = {}
        """Each NAME=VALUE that the app has set, for any visitor, oldest first."""
        self.requests: set[asyncio.Task[None]] = set()
        self.path_mode_problem: str | None = None
        """A notice about something that the app has asked for, and that path mode cannot serve."""

    @property
    def settings(self) -> PreviewSettings:
        return self.sandbox.settings.preview

    def cut(self) -> int:
        """Cut the preview's open connections, and return how many there were."""
        return sum(task.cancel() for task in self.requests)


@dataclass(frozen=True)
class PreviewRoute:
    """The preview that one request is for, and the URL by which the browser reached it."""

    preview: ActivePreview
    key: bytes
    scheme: bytes
    host: bytes
    prefix: bytes
    """In path mode, the start of every path, with no slash at its end. Otherwise it is empty."""
    target: bytes
    """The request's path and query, without the prefix."""

    @property
    def origin(self) -> bytes:
        return b"%s://%s" % (self.scheme, self.host)

    @property
    def browser_url(self) -> bytes:
        return self.origin + self.prefix

    @property
    def app_host(self) -> bytes:
        return b"localhost:%d" % self.preview.port

    @property
    def app_url(self) -> bytes:
        return b"http://" + self.app_host

    def to_app_address(self, text: bytes) -> bytes:
        """Replace the browser's URL with the app's, and remove the key, which the guest must not learn."""
        if self.key not in text:
            return text
        for encode in (lambda url: url, lambda url: quote(url, "").encode()):
            text = text.replace(encode(self.browser_url), encode(self.app_url))
        return (text.replace(self.prefix, b"") if self.prefix else text).replace(self.key, b"preview")

    def to_browser_address(self, location: bytes) -> bytes:
        """Translate a redirect to one of the app's own URLs into the URL that the browser uses."""
        port = rb"(?::80)?" if self.preview.port == 80 else b":%d" % self.preview.port
        own = rb"(?:https?:)?//(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])%s(?=[/?#]|\Z)" % port
        if found := re.match(own, location, re.IGNORECASE):
            rest = location[found.end() :]
            return self.browser_url + (rest if rest.startswith(b"/") else b"/" + rest)
        return self.prefix + location if re.match(rb"/(?![/\\])", location) else location


def find_route(
    active: Mapping[str, ActivePreview], request: h11.Request, handoff: PreviewHandoff
) -> PreviewRoute | None:
    """Find the preview that a request's host name or path names. `active` holds the previews by key."""
    host = header(request, b"host").decode("latin-1")
    target = request.target.decode("latin-1")
    if not (_HOST.fullmatch(host) and target.startswith("/")):
        return None
    if own := previews.read_host(host):
        key = own.key
        prefix = ""
    elif handoff.base and (found := previews.key_in_path(target, handoff.base)):
        key = found
        prefix = handoff.base + found
    else:
        return None
    preview = active.get(key)
    if preview is None or not _is_served(preview, own, handoff.scheme):
        return None
    return PreviewRoute(
        preview, *(text.encode("latin-1") for text in (key, handoff.scheme, host, prefix, target[len(prefix) :]))
    )


def _is_served(preview: ActivePreview, own: previews.PreviewHost | None, scheme: str) -> bool:
    """Return whether the preview may be served at this host. A page knows its key, and must not choose its site."""
    if own is None or own.domain == "localhost":
        return not preview.public
    domain = preview.settings.public_domain if preview.public else preview.settings.domain
    return scheme == "https" and own.domain == previews.name_of(domain or "")
