"""Child sandboxes, and links between sandboxes."""

from .call import Pair

HANDLERS: list[Pair] = []
