"""What a sandbox has saved, and what it starts from."""

from .checkpoints import Checkpoint, Checkpoints
from .storage import Layer, Storage

__all__ = ["Checkpoint", "Checkpoints", "Layer", "Storage"]
