"""A guest's files: reaching them through its agent, and copying between them and the host's."""

from .guest import GuestFiles, Wanted
from .replies import Entry

__all__ = ["Entry", "GuestFiles", "Wanted"]
