"""The kernel relay. Jupyter connects to the gateway and never to the guest, so the guest never has Jupyter's key."""

from .cells import CellSummary, Execution
from .guest_kernel import GuestKernel
from .messages import Message
from .relay import CellHooks, Relay

__all__ = ["CellHooks", "CellSummary", "Execution", "GuestKernel", "Message", "Relay"]
