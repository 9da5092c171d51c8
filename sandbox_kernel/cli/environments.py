"""The Python environment that `kernelspec add --python` or `--conda` names."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Environment:
    name: str
    """For the entry's name: lower-case letters, digits, dots, hyphens and underscores."""
    python: str
    program: dict[str, Any]
    """The provisioner's `kernel`."""


def find(python: str | None, conda: str | None) -> Environment | None:
    """None if neither is given."""
    if python is None and conda is None:
        return None
    raise NotImplementedError
