"""Presets, read from the package managers' own settings, so that a company's mirror works unasked."""

from . import pip
from .base import Credential, Preset, Surroundings

__all__ = ["VARIABLES", "Credential", "Preset", "Surroundings", "read"]

_READERS = {"@pip": pip.read}
VARIABLES = pip.VARIABLES


def read(name: str, where: Surroundings) -> Preset:
    """Blocks."""
    return _READERS[name](where)
