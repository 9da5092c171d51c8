"""A preview's addresses. Its key is in the first label of a host name of its own, or else in a path."""

import functools
import re
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ..text import quoted
from . import values
from .hosts import is_localhost, parse_host
from .rules import to_ascii

PATH = "sandbox/preview/"
"""Below Jupyter's base URL, and before a key."""
ID = re.compile(r"([0-9a-f]{8})-[0-9a-f]{16}")
"""It begins with its sandbox's."""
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


READERS = {"mode": values.choice("auto", "path"), "domain": _domain, "public_domain": _domain}


@dataclass(frozen=True)
class PreviewSettings:
    mode: str = "auto"
    domain: str | None = None
    public_domain: str | None = None
    """Both may end in a port."""


@dataclass(frozen=True)
class PreviewHost:
    key: str
    route: str
    """On a Hub, what follows /user/ in the server's base URL. Otherwise empty."""
    domain: str


def new_key(gateway: str) -> str:
    """Its gateway's id, and 110 random bits."""
    return f"sb{gateway}{''.join(secrets.choice(_ALPHABET) for _ in range(22))}"


def gateway_of(key: str) -> str:
    return key[2:10]


def label(key: str, route: str) -> str:
    spelled = re.sub(rb"[^a-z0-9]", lambda found: b"-%02x" % found[0][0], unquote_to_bytes(route.strip("/")))
    return f"{key}-{spelled.decode()}" if spelled else key


def read_host(host: str) -> PreviewHost | None:
    """`host` is as in a request's header."""
    if not (found := _HOST.fullmatch(host.lower())):
        return None
    route = unquote_to_bytes((found[2] or "").replace("-", "%"))
    if route and {b"", b".", b".."} & set(route.split(b"/")):
        return None
    return PreviewHost(found[1], quote(route, safe="/@~"), found[3])


def key_in_path(target: str, base: str) -> str | None:
    found = re.match(rf"{re.escape(base)}({_KEY})(?=[/?]|\Z)", target)
    return found[1] if found else None


def name_of(host: str) -> str:
    """Without its port, or brackets."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def is_local(host: str) -> bool:
    name = name_of(host)
    return name in ("127.0.0.1", "::1") or is_localhost(name)


def is_same_site(one: str, other: str) -> bool:
    """Whether a page on one could set cookies for the other."""
    site = _suffixes().privatesuffix(name_of(one))
    return site is not None and site == _suffixes().privatesuffix(name_of(other))


@functools.cache
def _suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()
