"""One sandbox's network: its rules as they stand, its secrets, its requests, and the record of it all."""

from .delivery import Delivery, Parcel
from .heritage import Heritage
from .network import Network
from .suggestion import suggest

__all__ = ["Delivery", "Heritage", "Network", "Parcel", "suggest"]
