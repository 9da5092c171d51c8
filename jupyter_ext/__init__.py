"""The entry points that Jupyter loads by name: the server extension, and `%load_ext jupyter_ext`.

Every submodule is private.
"""

import logging
from typing import Any

from sandbox_kernel.errors import unsupported_system

__all__ = ["load_ipython_extension"]


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    if refusal := unsupported_system():
        logging.getLogger("ServerApp").warning("sandbox-kernel is off. %s", refusal)
        return []
    from .server import SandboxExtension

    return [{"module": __name__, "app": SandboxExtension}]


def load_ipython_extension(shell: Any) -> None:
    """Give an ordinary kernel `%sandbox`, which acts on a sandbox of its own. A sandboxed kernel has it."""
    if shell.find_line_magic("sandbox") is None:
        from .magics import register

        register(shell)
