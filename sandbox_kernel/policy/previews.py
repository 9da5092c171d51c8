"""The settings and the addresses of previews.

A preview's key is in the first label of a host name of its own, or else in the path.
"""

import re
import secrets
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ..text import quoted
from . import values
from .hosts import is_localhost, parse_host
from .rules import public_suffixes, to_ascii
from .values import Key, Keys

PATH = "sandbox/preview/"
"""The part of a preview's path between Jupyter's base URL and the key."""
ID = re.compile(r"([0-9a-f]{8})-[0-9a-f]{16}")
"""A preview's id. Its first group is the sandbox's id."""
MAX_LABEL = 63

_ALPHABET = "abcdefghijklmnopqrstuvwxyz234567"
_KEY = r"sb[0-9a-f]{8}[a-z2-7]{22}"
_HOST = re.compile(rf"({_KEY})(?:-((?:[a-z0-9]|-[0-9a-f]{{2}})+))?\.([a-z0-9.-]+)(?::[0-9]{{1,5}})?")


def _domain(value: object) -> str:
    written = values.text(value).strip().lower()
    name, colon, port = written.removeprefix("https://").removeprefix("*.").removesuffix("/").partition(":")
    if "/" in name + port or not re.fullmatch(r"(:[1-9][0-9]{0,4})?", colon + port) or int(port or 0) > 65535:
        raise ValueError(f'{quoted(written)} is not a domain that is served by HTTPS, such as "previews.example.test"')
    host = parse_host(to_ascii(name))
    if not isinstance(host, str) or "." not in host:
        raise ValueError(f'{quoted(written)} can have no names below it: give one such as "previews.example.test"')
    return host if port in ("", "443") else f"{host}:{port}"


KEYS: Keys = {
    "mode": Key.choice(
        ("auto", "path"),
        '`"auto"`',
        'Whether a preview gets a host name of its own where possible. Use `"path"` if your browser or tunnel cannot '
        "reach names under localhost.",
    ),
    "domain": Key(
        _domain,
        "domain",
        "none",
        "A domain whose subdomains all lead to Jupyter by HTTPS. Each preview gets one. It may end in a port.",
    ),
    "public_domain": Key(
        _domain, "domain", "none", "A domain like `domain`, for the public URLs that other people may open."
    ),
}


@dataclass(frozen=True)
class PreviewSettings:
    """The values of [previews]. Either domain may end in a port."""

    mode: str = "auto"
    domain: str | None = None
    public_domain: str | None = None


@dataclass(frozen=True)
class PreviewHost:
    """The parts of a preview's own host name."""

    key: str
    route: str
    """On a Hub, the part of the server's base URL after /user/. Otherwise it is empty."""
    domain: str


def new_key(gateway: str) -> str:
    """Make a preview's key from its gateway's id and 110 random bits."""
    return f"sb{gateway}{''.join(secrets.choice(_ALPHABET) for _ in range(22))}"


def gateway_of(key: str) -> str:
    """Return the id of the gateway that made a key."""
    return key[2:10]


def label(key: str, route: str) -> str:
    """Build the first label of a preview's host name: its key, and on a Hub the server's route with escapes."""
    escaped = re.sub(rb"[^a-z0-9]", lambda found: b"-%02x" % found[0][0], unquote_to_bytes(route.strip("/")))
    return f"{key}-{escaped.decode()}" if escaped else key


def read_host(host: str) -> PreviewHost | None:
    """Parse a request's Host header. Return None if it is not a preview's own host name."""
    if not (found := _HOST.fullmatch(host.lower())):
        return None
    route = unquote_to_bytes((found[2] or "").replace("-", "%"))
    if route and {b"", b".", b".."} & set(route.split(b"/")):
        return None
    return PreviewHost(found[1], quote(route, safe="/@~"), found[3])


def key_in_path(target: str, base: str) -> str | None:
    """Return the key that follows `base` in a request's target, if there is one."""
    found = re.match(rf"{re.escape(base)}({_KEY})(?=[/?]|\Z)", target)
    return found[1] if found else None


def name_of(host: str) -> str:
    """Return the name in a Host header, without its port or brackets."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def is_local(host: str) -> bool:
    """Return True if a Host header names the loopback interface."""
    name = name_of(host)
    return name in ("127.0.0.1", "::1") or is_localhost(name)


def is_same_site(one: str, other: str) -> bool:
    """Return True if a page on one host could set cookies for the other."""
    site = public_suffixes().privatesuffix(name_of(one))
    return site is not None and site == public_suffixes().privatesuffix(name_of(other))
