"""Telling a browser from other clients of a raw port.

A browser sends the cookies of `localhost` to all its ports, and takes cookies from all. So a page that came straight
from a sandbox would be given Jupyter's login, and could set cookies for Jupyter.
"""

import enum
import re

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


class Visitor(enum.Enum):
    BROWSER = enum.auto()
    OTHER = enum.auto()
    TOO_SHORT = enum.auto()
    """It could still become a request."""
    UNFINISHED = enum.auto()
    """It is a request, with more headers to come."""


def judge(opening: bytes) -> Visitor:
    """By all that a client has sent so far."""
    if not opening.startswith(_STARTS):
        return Visitor.TOO_SHORT if any(start.startswith(opening) for start in _STARTS) else Visitor.OTHER
    line, is_whole, _ = opening.partition(b"\n")
    if is_whole and not _VERSION.search(line):
        return Visitor.OTHER
    end = _END.search(opening)
    head = opening[: end.start()] if end else opening
    if _SIGN.search(head) or len(head) > MAX_HEAD:
        return Visitor.BROWSER
    return Visitor.OTHER if end else Visitor.UNFINISHED


def could_be_a_page(greeting: bytes) -> bool:
    """Whether a browser would take what a server has sent unasked as the reply to its request."""
    return _PAGE.match(greeting[:SNIFFED]) is not None
