"""What a sandbox has saved, and what it starts from."""

from .carrier import Carrier
from .checkpoints import Checkpoint, Checkpoints
from .storage import Layer, Storage

__all__ = ["Carrier", "Checkpoint", "Checkpoints", "Layer", "Storage"]
