"""The parts of a shared folder that the host runs later, and that the guest therefore only reads."""

import contextlib
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...hostfs.scan import find_hooks
from ...hostfs.tree import Tree
from ...policy.folders import HostFolders, outermost, within
from ...policy.hooks import is_unprotected

MAX_PROTECTED = 100
"""Each is a mount, as is each folder on the way to it, and all of them slow the start."""


@dataclass(frozen=True)
class Protection:
    paths: list[str]
    hooks: list[str]
    """All that were found, whether or not they could be protected."""
    notes: list[str]


def protect(
    folder: str, host: HostFolders, unprotect: Sequence[str], writable: bool, clones: Container[str] = ()
) -> Protection:
    def wanted(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not is_unprotected(os.path.relpath(path, folder), unprotect)]

    found = find_hooks(folder)
    code, hooks = wanted(host.code_inside(folder)), [path for path in wanted(found.hooks) if path not in clones]
    # An entry of PATH or sys.path that is missing would be the guest's to create.
    for path in code if writable else ():
        with contextlib.suppress(OSError), Tree(folder) as tree:
            tree.make_folder(os.path.relpath(path, folder))
    kept = hooks[:MAX_PROTECTED]
    real = (os.path.realpath(path) for path in (*code, *kept, *_git_folders(folder, kept)) if os.path.exists(path))
    notes = []
    if found.channels:
        notes.append(f"{found.channels[0]} is a socket or a pipe, through which the sandbox can reach what holds it.")
    if writable and hooks[MAX_PROTECTED:]:
        notes.append(f"Only {MAX_PROTECTED} hooks are made read-only, so {hooks[MAX_PROTECTED]} and others are not.")
    return Protection(outermost(path for path in real if within(path, folder) and path != folder), hooks, notes)


def _git_folders(folder: str, hooks: Iterable[str]) -> Iterator[str]:
    """Where a .git that is a file says that the repository is."""
    for path in (path for path in hooks if path.endswith("/.git")):
        with contextlib.suppress(OSError), Tree(folder) as tree, tree.open(os.path.relpath(path, folder)) as file:
            line = file.readline(4096)
            if line.startswith(b"gitdir:") and b"\0" not in line:
                yield os.path.join(os.path.dirname(path), os.fsdecode(line.removeprefix(b"gitdir:").strip()))
