"""Sending a credential file's stand-in to the volume, in the place of the file itself."""

import io
import os
from collections.abc import Callable, Iterable

from ...hostfs.tree import Stamp, Tree
from ...policy.credential_files import kind_of
from ...policy.folders import within
from ..planning.masking import MaskedFiles

_WRITE_BITS = 0o222


class MaskedTree(Tree):
    """A folder of the host whose credential files are listed and read as their stand-ins."""

    def __init__(self, path: str, masked: MaskedFiles | None) -> None:
        super().__init__(path)
        self.stand_ins: dict[str, str] = {}
        """By the paths in this folder, as of the last listing."""
        self._masked = masked
        self._changes_seen = -1

    def listing(self, skip: Callable[[str], bool]) -> tuple[dict[str, Stamp], list[str]]:
        listed, unreadable = super().listing(skip)
        self._find_stand_ins()  # afterwards, so that no file is listed that has not been looked at
        for path, stand_in in self.stand_ins.items():
            if path in listed:
                stamp = Stamp.of(os.stat(stand_in))
                listed[path] = stamp._replace(mode=stamp.mode & ~_WRITE_BITS)
        return listed, unreadable

    def open(self, path: str) -> io.BufferedReader:
        return open(self.stand_ins[path], "rb") if path in self.stand_ins else super().open(path)

    def leave_to_guest(self, written: Iterable[tuple[str, Stamp]]) -> None:
        """Record the files that came from the guest. Whatever credentials they hold, it has them already."""
        for path, stamp in written:
            if self._masked and kind_of(full := f"{self.path}/{path}"):
                self._masked.leave_to_code(full, stamp.changed)

    def _find_stand_ins(self) -> None:
        if not self._masked:
            return
        self._masked.refresh(is_quick=False)
        if (changes := self._masked.changes) != self._changes_seen:
            spots = (spot for spot in self._masked.spots() if within(spot.file, self.path))
            self.stand_ins = {os.path.relpath(spot.file, self.path): spot.stand_in for spot in spots}
            self._changes_seen = changes
