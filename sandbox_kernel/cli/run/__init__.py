"""`jupyter sandbox run`: executing a notebook that nobody has vouched for, and saying what it did."""

from .command import run

__all__ = ["run"]
