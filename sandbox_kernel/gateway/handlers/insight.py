"""The operations for seeing into sandboxes."""

from .call import Pair

HANDLERS: list[Pair] = []
