"""Keeping, for a time, the host's files that a change overwrites or removes."""

import contextlib
import secrets
import time
from pathlib import Path

from .removal import remove_tree
from .tree import Stamp, Tree

KEPT_DAYS = 30


class Saved:
    """A new folder below `parent`, made when there is something to keep."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def keep(self, tree: Tree, path: str, stamp: Stamp | None) -> None:
        if not stamp or not (stamp.is_file or stamp.is_link):
            return
        with Tree(str(self.made())) as saved:
            saved.copy(tree, path, stamp)

    def made(self) -> Path:
        if not self.folder.exists():
            self._prune()
            self.folder.mkdir(0o700, parents=True)
        return self.folder

    def _prune(self) -> None:
        for folder in self.folder.parent.glob("*"):
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    remove_tree(folder)
