"""The SDK. Its classes are imported from the top of the package."""

from .sandbox import AsyncSandbox, Sandbox

__all__ = ["AsyncSandbox", "Sandbox"]
