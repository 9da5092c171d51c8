"""Building the image that stands in for `host`, from a Python environment's version and packages."""

from .building import build

__all__ = ["build"]
