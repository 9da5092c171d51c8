"""One sandbox's network: its rules as they stand, its secrets, its requests, and the record of it all."""

from .heritage import Heritage
from .network import Network
from .suggestion import suggest

__all__ = ["Heritage", "Network", "suggest"]
