"""`jupyter sandbox ssh`. SSH ends here, on the host: each channel becomes an operation, and the guest has no sshd."""

from .command import ssh

__all__ = ["ssh"]
