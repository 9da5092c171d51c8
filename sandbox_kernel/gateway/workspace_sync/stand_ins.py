"""Sending a credential file's stand-in to the volume, in the place of the file itself."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable

from ...hostfs.tree import Stamp, Tree
from ...planning.masking import MaskedFiles
from ...policy.credential_files import MAX_BYTES, kind_of, mask
from ...policy.folders import within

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
        # Afterwards, so that no file is listed that has not been looked at.
        if not self._find_stand_ins():
            listed = {path: stamp for path, stamp in listed.items() if not self._has_unmasked_credentials(path)}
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

    def _find_stand_ins(self) -> bool:
        """Return False if this folder has been moved, or the sandbox is about to leave it. Its stand-ins then stay."""
        if not self._masked:
            return True
        self._masked.refresh(is_quick=False)
        changes = self._masked.changes
        spots = self._masked.spots() if changes != self._changes_seen else None
        if not self._masked.looks_after(self.path, self.inode[1]):
            return False
        if spots is not None:
            inside = (spot for spot in spots if within(spot.file, self.path))
            self.stand_ins = {os.path.relpath(spot.file, self.path): spot.stand_in for spot in inside}
            self._changes_seen = changes
        return True

    def _has_unmasked_credentials(self, path: str) -> bool:
        if path not in self.stand_ins and (kind := kind_of(f"{self.path}/{path}")):
            with contextlib.suppress(OSError), self.open(path) as file:
                return mask(kind, file.read(MAX_BYTES + 1)) is not None
        return False
