"""Decisions about browsers: what a page may load, and whether the client of a forwarded port is a browser.

A browser sends the cookies of `localhost` to every port, and accepts cookies from every port. A page that came straight
from a forwarded port would therefore get Jupyter's login, and could set cookies for Jupyter.
"""

import enum
import re

from .hosts import Endpoint
from .network import NetworkPolicy
from .rules import Rule

MAX_HEAD = 64 << 10
SNIFFED = 2048
"""More bytes of a reply than any browser reads to guess its type."""

# Before any other method, a browser sends a preflight request with OPTIONS.
_REQUEST_STARTS = (b"GET /", b"HEAD /", b"POST /", b"OPTIONS /")
_VERSION = re.compile(rb" HTTP/1\.[01]\r?\Z")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
# Not Sec-Fetch-Mode, which Node's fetch sends too.
_BROWSER_HEADER = re.compile(rb"^(sec-fetch-(site|dest):|user-agent:[ \t]*mozilla/)", re.IGNORECASE | re.MULTILINE)
# Browsers skip a few bytes before a status line. Some also accept Shoutcast's status line, or bare markup.
_PAGE = re.compile(rb".{0,16}http|icy|[\s\x00\xef\xbb\xbf\xfe\xff]*<", re.IGNORECASE | re.DOTALL)

PAGE_RIGHTS = "allow-scripts allow-forms allow-modals allow-downloads allow-pointer-lock"
"""The `sandbox` flags of a preview's page. Pop-ups and leaving the frame would get around the allowlist."""


class ClientKind(enum.Enum):
    BROWSER = enum.auto()
    OTHER = enum.auto()
    TOO_SHORT = enum.auto()
    """The bytes so far could still become an HTTP request."""
    UNFINISHED = enum.auto()
    """The bytes are an HTTP request with more headers to come."""


def classify_client(opening: bytes) -> ClientKind:
    """Tell whether a client is a browser, from all that it has sent so far."""
    if not opening.startswith(_REQUEST_STARTS):
        return ClientKind.TOO_SHORT if any(start.startswith(opening) for start in _REQUEST_STARTS) else ClientKind.OTHER
    line, is_whole, _ = opening.partition(b"\n")
    if is_whole and not _VERSION.search(line):
        return ClientKind.OTHER
    end = _END_OF_HEAD.search(opening)
    head = opening[: end.start()] if end else opening
    if _BROWSER_HEADER.search(head) or len(head) > MAX_HEAD:
        return ClientKind.BROWSER
    return ClientKind.OTHER if end else ClientKind.UNFINISHED


def could_be_a_page(greeting: bytes) -> bool:
    """Return True if a browser would take a server's unprompted greeting as the reply to its request."""
    return _PAGE.match(greeting[:SNIFFED]) is not None


def content_sources(policy: NetworkPolicy) -> list[str]:
    """Turn the allowlist into the sources of a content security policy.

    Such a policy cannot say "except", so a rule is left out if a deny rule, a ceiling or a route touches it. Only
    HTTPS is included: a browser cannot check where a name leads, but it does check certificates.
    """
    if policy.locked:
        return []
    sources = []
    for rule in policy.allow:
        if not isinstance(rule.target, str) or rule.mirror or rule.preset or rule.port == 80:
            continue
        port = rule.port or 443
        denied = any(_overlaps(rule.target, port, deny) for deny in (*policy.deny, *policy.revoked))
        permitted = all(any(_includes(limit, rule.target, port) for limit in rules) for rules in policy.ceilings)
        if permitted and not denied and Endpoint(rule.target, port) not in policy.routes:
            sources.append(f"https://{rule.target}:{port}")
    return list(dict.fromkeys(sources))


def _includes(rule: Rule, target: str, port: int) -> bool:
    """Return True if a rule covers a target. A wildcard target is matched as if it were a name.

    A preset's rule covers nothing here, because a browser cannot be limited to downloads.
    """
    return not rule.preset and rule.allows(Endpoint(target, port))


def _overlaps(target: str, port: int, deny: Rule) -> bool:
    if not isinstance(deny.target, str):
        return target == "*"
    return deny.port in (None, port) and (
        deny.denies(Endpoint(target, port)) or _includes(Rule(target, port), deny.target, port)
    )
