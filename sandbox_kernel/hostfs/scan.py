"""Looking through a folder. A guest can make these answers incomplete, and nothing worse."""

import contextlib
import itertools
import os
import stat
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..policy.hooks import ENVIRONMENT_MARKS, HOOKS
from .tree import DRAFT

MAX_ENTRIES = 20_000
MAX_FOLDERS = 1000
_PER_FOLDER = 2000
_NOT_SEARCHED = ("node_modules", "__pycache__", ".ipynb_checkpoints")
_LEAST_SIZE = 1024


@dataclass
class Findings:
    hooks: list[str] = field(default_factory=list)
    """Hooks and Python environments, nearest the top first."""
    channels: list[str] = field(default_factory=list)
    """Sockets and pipes."""


def find_hooks(top: str) -> Findings:
    """Quick enough for every start, so it stops after MAX_FOLDERS or MAX_ENTRIES. The top is always searched."""
    found = Findings()
    pending, entries_left = deque([top]), MAX_ENTRIES
    for _ in range(MAX_FOLDERS):
        if not pending or entries_left <= 0:
            break
        folder = pending.popleft()
        entries = list(itertools.islice(_entries(folder), _PER_FOLDER))
        entries_left -= len(entries)
        names = {entry.name for entry in entries}
        if len(entries) == _PER_FOLDER:
            names |= {name for name in (*HOOKS, ".venv", "venv") if os.path.lexists(f"{folder}/{name}")}
            pending += [f"{folder}/{name}" for name in (".venv", "venv") if name in names]
        if folder != top and names & ENVIRONMENT_MARKS:
            found.hooks.append(folder)
            continue
        found.hooks += [f"{folder}/{name}" for name in sorted(names & HOOKS)]
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in HOOKS and entry.name not in _NOT_SEARCHED:
                    pending.append(entry.path)
            elif not entry.is_file(follow_symlinks=False) and not entry.is_symlink():
                found.channels.append(entry.path)
    found.hooks = list(dict.fromkeys(found.hooks))
    return found


def disk_use(top: str, skipped: Collection[str], moment: float, with_drafts: bool = True) -> tuple[int, int]:
    """The bytes on disk below `top`, and how many of them have not changed since `moment`."""
    total = older = 0
    pending, linked = [top], set()
    while pending:
        for entry in _entries(pending.pop()):
            with contextlib.suppress(OSError):
                found = entry.stat(follow_symlinks=False)
                if entry.path in skipped or found.st_ino in linked or (not with_drafts and DRAFT.fullmatch(entry.name)):
                    continue
                if stat.S_ISDIR(found.st_mode):
                    pending.append(entry.path)
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
                size = max(found.st_blocks * 512, _LEAST_SIZE)  # an empty file takes an inode
                total += size
                older += size if found.st_ctime < moment else 0
    return total, older


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries
