"""Watching a running box for what no engine prevents: a full disk, and files that the host will run."""

from .covers import Covers
from .disk import DiskMeter
from .patrol import Patrol

__all__ = ["Covers", "DiskMeter", "Patrol"]
