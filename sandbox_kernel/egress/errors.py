"""Why a connection did not go through."""

from ..policy.network import Denial


class Blocked(Exception):
    def __init__(self, denial: Denial) -> None:
        self.denial = denial


class Unreachable(Exception):
    """The endpoint is allowed, but could not be reached. The text says why."""
