"""The parts of a workspace that the host runs later, and that the guest therefore only reads."""

import contextlib
import glob
import json
import os
from collections.abc import Iterable, Iterator, Sequence

from ...policy.folders import HostFolders, outermost, within
from .workspace import Workspace

# What git, shells, editors and coding agents run on opening a folder. No such list can be complete.
HOOKS = (
    *(".git", ".hg", ".husky", ".pre-commit-config.yaml", ".envrc"),
    *(".vscode", ".idea", ".devcontainer", ".claude", ".codex", ".cursor", ".mcp.json"),
)
_MAX_ENTRIES = 5000


def protected_paths(workspace: Workspace, host: HostFolders, unprotect: Sequence[str]) -> list[str]:
    if not workspace.shared:
        return []
    folder = workspace.path
    found = [*host.code_inside(folder), *(f"{folder}/{name}" for name in HOOKS), *_environments(folder)]
    spared = [os.path.join(folder, name) for name in unprotect]
    wanted = [path for path in found if not any(within(path, other) for other in spared)]
    # An entry of PATH or sys.path that is missing would be the guest's to create.
    for path in set(wanted) & set(host.code_inside(folder)):
        with contextlib.suppress(OSError):
            os.makedirs(path)
    real = (os.path.realpath(path) for path in wanted if os.path.exists(path))
    return outermost(path for path in real if within(path, folder) and path != folder)


def kernel_prefixes(jupyter_folders: Iterable[str]) -> Iterator[str]:
    """The environments that installed kernels run on, sandboxed or not."""
    for folder in dict.fromkeys(jupyter_folders):
        for file in glob.glob(f"{glob.escape(folder)}/kernels/*/kernel.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(file) as text:
                spec = json.load(text)
                wrapped = spec.get("metadata", {}).get("kernel_provisioner", {}).get("config", {}).get("kernel")
                programs = os.path.dirname((wrapped or spec)["argv"][0])
                if os.path.isabs(programs) and _is_environment(os.path.dirname(programs)):
                    yield os.path.dirname(programs)


def _environments(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            inner = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    likely_first = sorted(inner, key=lambda path: "env" not in os.path.basename(path))
    return [path for path in likely_first[:_MAX_ENTRIES] if _is_environment(path)][:50]


def _is_environment(folder: str) -> bool:
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")
