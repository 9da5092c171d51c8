"""Tell a rewrite from new data, so that the disk limit does not stop the code halfway through a user's file."""

from collections.abc import Mapping
from typing import NamedTuple

LARGE = 1 << 20
"""Smaller files are not tracked: they are written in less time than a walk takes."""
QUIET = 10.0
"""The seconds without a change after which a file counts as finished."""


class Sighting(NamedTuple):
    """A file as one walk saw it. It is busy if it changed within the last QUIET seconds."""

    size: int
    is_busy: bool


class Rewrites:
    """The large files of one folder, from walk to walk.

    While files are being written, each may grow by its finished size before that counts. One new file may reach the
    size of the largest finished one, since it may be about to take that one's place.
    """

    def __init__(self) -> None:
        self.finished: dict[str, int] = {}
        """Each file's size when it was last whole."""
        self.last_seen: dict[str, Sighting] = {}
        self.is_under_way = False
        """True if a file that was whole is being written again."""

    def update(self, seen: Mapping[str, Sighting], has_cell_ended: bool) -> int:
        """Take in one walk, and return the growth that does not count until the writing stops.

        `seen` has all files that are large, or are in `last_seen`.
        """
        finished = {path: size for path, size in self.finished.items() if path in seen}
        for path, now in seen.items():
            before = self.last_seen.get(path, now)
            if has_cell_ended or now.size < before.size:
                finished[path] = max(finished.get(path, 0), before.size, now.size)
        self.is_under_way = any(seen[path].is_busy for path in finished)
        for path, now in seen.items():
            # In a loop over many files, the growth of the first must not stop the code inside the last.
            if not now.is_busy and not (self.is_under_way and path in finished):
                finished[path] = now.size
        grown = {path: seen[path].size - size for path, size in finished.items() if seen[path].size > size}
        newest = max((now.size for path, now in seen.items() if path not in finished), default=0)
        allowance = max(sum(finished[path] for path in grown), max(finished.values(), default=0))
        self.finished = finished
        self.last_seen = dict(seen)
        return min(sum(grown.values()) + newest, allowance)
