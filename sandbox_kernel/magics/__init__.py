"""`%sandbox`, for sandboxed and ordinary kernels alike. This package is delivered to the guest with the agent."""

from .magic import Event, SandboxMagic

__all__ = ["Event", "SandboxMagic"]
