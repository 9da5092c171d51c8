"""Operations that only a kernel's provisioner calls, between the kernel's starts."""

from . import messages as m
from .operation import PRIVATE, Operation

BAD_SETTINGS = ("bad_settings", "unknown_profile")
"""The errors in spite of which a kernel restarts, on the last settings that worked."""


class MoveNotebook(m.Addressed, kw_only=True):
    folder: m.HostPath
    """Where the notebook now is."""


MOVE_NOTEBOOK = Operation(
    "move-notebook", MoveNotebook, m.Nothing, "Have a kernel's next start use another folder.", faces=PRIVATE
)
RELEASE_SOCKETS = Operation(
    "release-sockets", m.Addressed, m.Nothing, "Stop listening for Jupyter until a kernel runs again.", faces=PRIVATE
)
