"""Run untrusted code in Jupyter.

The Python API is what `__all__` lists. Every submodule is private; docs/compatibility.md names the
rest of the public surface.
"""

from .errors import SandboxError

__all__ = ["SandboxError", "__version__"]

__version__ = "0.1.0"
