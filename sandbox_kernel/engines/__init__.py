"""Engines start boxes. `base` has the contract that each one keeps, and `registry` chooses among them."""

from .base import (
    Box,
    BoxContext,
    BoxSpec,
    Capabilities,
    Counters,
    Device,
    Engine,
    EngineUnavailable,
    Limits,
    Mask,
    Mount,
    Overmount,
    Progress,
    Usage,
    Volume,
    writable_mount_parents,
)
from .bubblewrap.engine import Bubblewrap
from .docker.engine import Docker
from .images import (
    OWN_IMAGE_PREFIX,
    BuildStep,
    Image,
    ImageDrafts,
    Images,
    OnOutput,
    TarMembers,
    limit_writes,
    text_member,
)
from .kubernetes.engine import Kubernetes
from .linux.uid_mapping import GUEST_ID, guest_ids
from .registry import EngineRegistry
from .remote import Remote

__all__ = [
    "GUEST_ID",
    "OWN_IMAGE_PREFIX",
    "Box",
    "BoxContext",
    "BoxSpec",
    "BuildStep",
    "Capabilities",
    "Counters",
    "Device",
    "Engine",
    "EngineRegistry",
    "EngineUnavailable",
    "Image",
    "ImageDrafts",
    "Images",
    "Limits",
    "Mask",
    "Mount",
    "OnOutput",
    "Overmount",
    "Progress",
    "TarMembers",
    "Usage",
    "Volume",
    "default_engines",
    "guest_ids",
    "limit_writes",
    "text_member",
    "writable_mount_parents",
]


def default_engines() -> EngineRegistry:
    """Return the product's engines, in the order in which engine = "auto" tries them."""
    return EngineRegistry([Bubblewrap(), Docker(), Kubernetes(), Remote()])
