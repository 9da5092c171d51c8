"""The kernel relay. Jupyter connects to the gateway, never to the guest, which never has Jupyter's key."""

from .cells import Turn
from .guest_kernel import GuestKernel
from .messages import Message
from .relay import Relay
from .summary import CellSummary

__all__ = ["CellSummary", "GuestKernel", "Message", "Relay", "Turn"]
