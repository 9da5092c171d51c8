"""What a preset is read from, and what it yields."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from ...errors import SandboxError
from ...policy.folders import with_home
from ...policy.hosts import Endpoint, parse_host, split_port
from ...policy.rules import Rule, to_ascii


@dataclass(frozen=True)
class Login:
    authorization: str = field(repr=False)
    password: str = field(repr=False)


@dataclass(frozen=True)
class Mirror:
    scheme: str
    authority: str
    endpoint: Endpoint
    path: str
    login: Login | None = None
    had_token: bool = False
    """Whether something that may be a secret, and that no header can carry, was taken out of the URL."""

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def folder(self) -> str:
        return self.path.rstrip("/") + "/"


def basic_login(user: str, password: str) -> Login:
    """A token is often written as a user name with no password."""
    pair = f"{user}:{password}".encode(errors="surrogateescape")
    return Login(f"Basic {base64.b64encode(pair).decode()}", password or user)


def is_remote(url: str) -> bool:
    """Anything else is left out of a preset: the guest does not see the host's folders."""
    return url.lower().startswith(("http://", "https://"))


def parse_mirror(url: str, origin: str) -> Mirror:
    """`origin` names the file or the variable that holds this http or https URL."""
    try:
        parts = urlsplit(url.strip())
        userinfo, _, authority = parts.netloc.rpartition("@")
        host, port = split_port(authority)
        endpoint = Endpoint(parse_host(to_ascii(host)), port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        # Neither the URL nor a part of it is quoted: it may hold a password.
        raise SandboxError(
            "bad_settings",
            f"{origin} holds a URL with no usable host.",
            "Correct it. In a password, write / as %2F, ? as %3F and # as %23.",
        ) from None
    user, _, password = userinfo.partition(":")
    login = basic_login(unquote(user), unquote(password)) if user or password else None
    return Mirror(parts.scheme, authority, endpoint, parts.path, login, bool(parts.query))


STAND_IN_TOKEN = "added-by-the-sandbox"
"""cargo will not ask a registry that wants a token unless it has one. The gateway replaces it."""


@dataclass(frozen=True)
class PresetContext:
    home: str
    prefix: str
    """The Python environment's."""
    variables: Mapping[str, str]
    trusted: Callable[[str], bool]
    """Whether a file is one that no guest could have written."""

    def expand_home(self, path: str) -> str:
        return with_home(path, self.home)


@dataclass(frozen=True)
class Credential:
    """The gateway adds it to GET and HEAD requests, on verified TLS to this endpoint. The guest never has it."""

    endpoint: Endpoint
    path: str
    """The part of the host that it is for. Of several for one endpoint, the longest that matches is used."""
    authorization: str = field(repr=False)
    """The whole value of that header."""
    password: str = field(repr=False)
    """The password or token by itself, so that an echo of it can be scrubbed."""


@dataclass
class Preset:
    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """Points the guest's tool at the same places, with no credentials."""
    files: dict[str, str] = field(default_factory=dict)
    """Likewise, by their paths in the box. The agent creates their folders."""
    ca_files: list[str] = field(default_factory=list)
    unverified: list[Rule] = field(default_factory=list)
    """The mirrors whose certificates the user has told the tool not to check. The gateway does not either."""
    credentials: list[Credential] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list, compare=False)
    """The host's settings files that it was read from. Any of them may hold a credential."""
