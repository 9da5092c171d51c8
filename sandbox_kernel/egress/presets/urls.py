"""A mirror's URL, taken apart into what the guest may have and what it may not."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from ...errors import SandboxError
from ...policy.hosts import Endpoint, parse_host, split_port
from ...policy.rules import to_ascii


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


def basic(user: str, password: str) -> Login:
    """A token is often written as a user name with no password."""
    pair = f"{user}:{password}".encode(errors="surrogateescape")
    return Login(f"Basic {base64.b64encode(pair).decode()}", password or user)


def is_remote(url: str) -> bool:
    """Anything else is left out of a preset: the guest does not see the host's folders."""
    return url.lower().startswith(("http://", "https://"))


def parse(url: str, origin: str) -> Mirror:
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
    login = basic(unquote(user), unquote(password)) if user or password else None
    return Mirror(parts.scheme, authority, endpoint, parts.path, login, bool(parts.query))
