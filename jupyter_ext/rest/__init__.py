"""The gateway's operations as REST, behind Jupyter's login."""

from .handler import rule
from .routes import addresses

__all__ = ["addresses", "rule"]
