"""The Python SDK. Users import its classes from `sandbox_kernel`."""

from .sandbox import AsyncSandbox, Sandbox

__all__ = ["AsyncSandbox", "Sandbox"]
