"""The gateway's operations as REST, behind Jupyter's login."""

from .handler import rule

__all__ = ["rule"]
