"""What Jupyter loads by name: the server extension, and `%load_ext jupyter_ext`. Its submodules are private."""

from typing import Any

__all__ = ["load_ipython_extension"]


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    from .server import SandboxExtension

    return [{"module": __name__, "app": SandboxExtension}]


def load_ipython_extension(shell: Any) -> None:
    """Give an ordinary kernel `%sandbox`, acting on a sandbox of its own. A sandboxed kernel has it already."""
    if shell.find_line_magic("sandbox") is None:
        from .magics import register

        register(shell)
