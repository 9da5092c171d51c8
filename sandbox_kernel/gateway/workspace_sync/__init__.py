"""Keeping a workspace and its volume alike, on an engine that cannot mount it."""

from .calls import and_sync
from .keeper import Keeper

__all__ = ["Keeper", "and_sync"]
