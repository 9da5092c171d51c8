"""The operations for files."""

from .call import Pair

HANDLERS: list[Pair] = []
