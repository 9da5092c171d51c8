"""What `jupyter sandbox ssh` needs, besides `exec` and `shell`."""

from .commands import ExecResult
from .exposure import AtPort
from .messages import Addressed, Nothing
from .operation import PRIVATE, Operation

# `ready` means that the port has answered. Its bytes come as `stdout`, and an empty one is their end.
TUNNEL = Operation("tunnel", AtPort, Nothing, "Carry one connection to a port.", faces=PRIVATE)
SFTP = Operation("sftp", Addressed, ExecResult, "Run an SFTP server in a sandbox.", faces=PRIVATE)
