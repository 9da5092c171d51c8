"""Watching a running box for what no engine prevents: a full disk, and files that the host will run."""

from .disk import DiskMeter
from .patrol import Patrol
from .protection import Covers

__all__ = ["Covers", "DiskMeter", "Patrol"]
