"""Finding an installed tool, and learning its defaults once."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from .base import Surroundings

T = TypeVar("T")


def find(name: str, where: Surroundings, also: Iterable[str] = ()) -> str | None:
    """The real path of a program on the caller's PATH, or else in one of `also`, that no guest could have written."""
    for folder in (*where.variables.get("PATH", os.defpath).split(":"), *also):
        path = os.path.join(folder, name)
        runs = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)
        # The folder too, or a guest's link could choose among the host's programs.
        if runs and where.trusted(folder) and where.trusted(path):
            return os.path.realpath(path)
    return None


def until_changed(learn: Callable[[str], T]) -> Callable[[str], T]:
    """Keep what is learnt from a file for as long as the file stays the same. A failure is not kept."""

    @functools.lru_cache(maxsize=16)
    def kept(path: str, version: tuple[int, ...]) -> T:
        return learn(path)

    def current(path: str) -> T:
        found = os.stat(path)
        return kept(path, (found.st_mtime_ns, found.st_size, found.st_ino))

    return current
