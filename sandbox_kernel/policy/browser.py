"""The allowlist as a browser's content security policy, which has no way to say "except"."""

import enum
import re

from .hosts import Endpoint
from .network import NetworkPolicy
from .rules import Rule

MAX_HEAD = 64 << 10
SNIFFED = 2048
"""More of a reply than any browser reads to guess its type."""

# For any other method a browser first asks leave, with OPTIONS.
_STARTS = (b"GET /", b"HEAD /", b"POST /", b"OPTIONS /")
_VERSION = re.compile(rb" HTTP/1\.[01]\r?\Z")
_END = re.compile(rb"\n\r?\n")
# Not Sec-Fetch-Mode, which Node's fetch sends too.
_SIGN = re.compile(rb"^(sec-fetch-(site|dest):|user-agent:[ \t]*mozilla/)", re.IGNORECASE | re.MULTILINE)
# Browsers forgive a few bytes before a status line, and some take Shoutcast's for one, or bare markup for a page.
_PAGE = re.compile(rb".{0,16}http|icy|[\s\x00\xef\xbb\xbf\xfe\xff]*<", re.IGNORECASE | re.DOTALL)


class ClientKind(enum.Enum):
    BROWSER = enum.auto()
    OTHER = enum.auto()
    TOO_SHORT = enum.auto()
    """It could still become a request."""
    UNFINISHED = enum.auto()
    """It is a request, with more headers to come."""


def classify_client(opening: bytes) -> ClientKind:
    """By all that a client has sent so far."""
    if not opening.startswith(_STARTS):
        return ClientKind.TOO_SHORT if any(start.startswith(opening) for start in _STARTS) else ClientKind.OTHER
    line, is_whole, _ = opening.partition(b"\n")
    if is_whole and not _VERSION.search(line):
        return ClientKind.OTHER
    end = _END.search(opening)
    head = opening[: end.start()] if end else opening
    if _SIGN.search(head) or len(head) > MAX_HEAD:
        return ClientKind.BROWSER
    return ClientKind.OTHER if end else ClientKind.UNFINISHED


def could_be_a_page(greeting: bytes) -> bool:
    """Whether a browser would take what a server has sent unasked as the reply to its request."""
    return _PAGE.match(greeting[:SNIFFED]) is not None


PAGE_RIGHTS = "allow-scripts allow-forms allow-modals allow-downloads allow-pointer-lock"
"""What a preview's sandbox allows. Not pop-ups or leaving its frame, which would get round the allowlist."""


def content_sources(policy: NetworkPolicy) -> list[str]:
    """Only rules that hold in full, and only HTTPS: a browser cannot vet addresses, but it checks certificates."""
    sources = []
    for rule in () if policy.locked else policy.allow:
        if isinstance(rule.target, str) and not (rule.mirror or rule.preset) and rule.port != 80:
            port = rule.port or 443
            denied = any(_overlap(rule.target, port, deny) for deny in (*policy.deny, *policy.revoked))
            permitted = all(any(_includes(limit, rule.target, port) for limit in rules) for rules in policy.ceilings)
            if permitted and not denied and Endpoint(rule.target, port) not in policy.routes:
                sources.append(f"https://{rule.target}:{port}")
    return list(dict.fromkeys(sources))


def _includes(rule: Rule, target: str, port: int) -> bool:
    """A wildcard is included where a name that is spelled like it would be. A browser cannot be held to downloads."""
    return not rule.preset and rule.allows(Endpoint(target, port))


def _overlap(target: str, port: int, deny: Rule) -> bool:
    if not isinstance(deny.target, str):
        return target == "*"
    return deny.port in (None, port) and (
        deny.denies(Endpoint(target, port)) or _includes(Rule(target, port), deny.target, port)
    )
