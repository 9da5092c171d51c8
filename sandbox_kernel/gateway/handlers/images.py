"""Building images, and making one of a sandbox."""

from .call import Pair

HANDLERS: list[Pair] = []
