"""Images that are built from a Containerfile, derived by installing system packages, or promoted from a sandbox."""

from .shelf import Shelf, reclaim

__all__ = ["Shelf", "reclaim"]
