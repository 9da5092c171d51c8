"""The kernel relay. Jupyter connects to the gateway and never to the guest, so the guest never has Jupyter's key."""

from .cells import Execution
from .guest_kernel import GuestKernel
from .messages import Message
from .notices import CellSummary
from .relay import CellHooks, Relay

__all__ = ["CellHooks", "CellSummary", "Execution", "GuestKernel", "Message", "Relay"]
