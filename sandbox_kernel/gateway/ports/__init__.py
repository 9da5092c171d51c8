"""Showing a guest's web server to a browser. Jupyter only carries the bytes: all rules are here."""

from .addresses import describe
from .entry import Entry
from .registry import Previews

__all__ = ["Entry", "Previews", "describe"]
