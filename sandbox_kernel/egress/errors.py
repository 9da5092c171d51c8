"""The two ways in which an outgoing connection can fail."""

from ..policy.network import Denial


class Blocked(Exception):
    """The policy refuses the connection or the request."""

    def __init__(self, denial: Denial) -> None:
        self.denial = denial


class Unreachable(Exception):
    """The endpoint is allowed, but could not be reached. The message says why."""
