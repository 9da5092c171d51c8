"""Folders that exist in a box only to hold a mount."""

from ..policy.folders import between, outermost
from .base import BoxSpec

_SCRATCH = "/tmp"


def writable_holders(spec: BoxSpec) -> list[str]:
    """Return the holder folders that must be made read-only, or what is written there would vanish.

    These are the ones below /tmp. All others lie in the box's root, which is read-only already.
    """
    tops = outermost([*(mount.target for mount in spec.mounts), *(volume.target for volume in spec.volumes)])
    return sorted({folder for top in tops for folder in between(_SCRATCH, top)})
