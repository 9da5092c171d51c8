"""The parts of a shared folder that the host runs later, and that the guest therefore only reads."""

import contextlib
import glob
import json
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...hostfs.scan import find_hooks
from ...hostfs.tree import Tree
from ...policy.folders import HostFolders, outermost, within
from ...policy.hooks import ENVIRONMENT_MARKS, is_unprotected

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


def kernel_prefixes(jupyter_folders: Iterable[str]) -> Iterator[str]:
    """The environments that installed kernels run on, sandboxed or not."""
    for folder in dict.fromkeys(jupyter_folders):
        for file in glob.glob(f"{glob.escape(folder)}/kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(file) as text:
                spec = json.load(text)
                wrapped = spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}).get("kernel")
                programs = os.path.dirname(program := (wrapped or spec)["argv"][0])
                # One that has been removed would be a guest's to make again, and the gateway would then run it.
                has_gone = wrapped and "/bin/python" in program and not os.path.exists(program)
                if os.path.isabs(programs) and (has_gone or _is_environment(os.path.dirname(programs))):
                    yield os.path.dirname(programs)


def _git_folders(folder: str, hooks: Iterable[str]) -> Iterator[str]:
    """Where a .git that is a file says that the repository is."""
    for path in (path for path in hooks if path.endswith("/.git")):
        with contextlib.suppress(OSError), Tree(folder) as tree, tree.open(os.path.relpath(path, folder)) as file:
            line = file.readline(4096)
            if line.startswith(b"gitdir:") and b"\0" not in line:
                yield os.path.join(os.path.dirname(path), os.fsdecode(line.removeprefix(b"gitdir:").strip()))


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in ENVIRONMENT_MARKS)
