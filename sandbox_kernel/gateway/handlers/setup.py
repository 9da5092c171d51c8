"""The operations for setting a sandbox up: packages and Git."""

from .call import Pair

HANDLERS: list[Pair] = []
