"""What the panel needs from the server besides REST. These routes are private to it."""

from typing import Any

from ..kernel_guard import KernelChoices
from .failures import AttemptIds, FailuresHandler
from .notebook import NotebookHandler
from .terminal import TerminalHandler

__all__ = ["rules"]


def rules(choices: KernelChoices) -> list[tuple[Any, ...]]:
    """For an extension's `handlers`."""
    return [
        (r"/sandbox/panel/notebook", NotebookHandler, {"choices": choices}),
        (r"/sandbox/panel/failures", FailuresHandler, {"attempts": AttemptIds()}),
        (r"/sandbox/panel/terminal/([0-9a-f]{8})", TerminalHandler),
    ]
