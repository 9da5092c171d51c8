"""Run untrusted code in Jupyter.

The Python API is what `__all__` lists. Every submodule is private; docs/reference/compatibility.md names the
rest of the public surface.
"""

from typing import TYPE_CHECKING

from .errors import SandboxError
from .version import __version__

if TYPE_CHECKING:
    from .sdk import AsyncSandbox, Sandbox

__all__ = ["AsyncSandbox", "Sandbox", "SandboxError", "__version__"]


def __getattr__(name: str) -> object:
    """The SDK is loaded when it is asked for, since this package is on every kernel's start path."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import sdk

    return getattr(sdk, name)
