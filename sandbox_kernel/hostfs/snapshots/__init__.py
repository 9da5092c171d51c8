"""Snapshots and volumes on the host's disk. All of it blocks. docs/reference/formats.md describes the formats."""

from .blobs import Batch, Room
from .catalog import About, Record, VolumeRecord
from .depot import Depot
from .manifest import Manifest

__all__ = ["About", "Batch", "Depot", "Manifest", "Record", "Room", "VolumeRecord"]
