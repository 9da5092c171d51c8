"""The engine `remote`: boxes that a Hub's shared gateway runs."""

from .engine import Remote

__all__ = ["Remote"]
