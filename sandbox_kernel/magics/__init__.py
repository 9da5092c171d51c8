"""`%sandbox`, for sandboxed and ordinary kernels alike. This package is delivered to the guest with the agent."""

from .magic import Call, Event, SandboxMagic

__all__ = ["Call", "Event", "SandboxMagic"]
