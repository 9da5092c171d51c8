"""The host's caches of models and packages. A box reads them through symlinks in a writable cache layer."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..api.messages import Caller
from ..engines import Mount
from ..errors import SandboxError
from ..hostfs.safe_dir import MAX_ENTRIES
from ..hostfs.symlink_farm import SymlinkFarm
from ..hostfs.symlinks import resolve
from ..policy.caches import HOSTS, OWN, STORES, TOKEN_FILES, CacheStore
from ..policy.folders import HostFolders, with_home, within
from ..store.write_history import GuestWriteHistory
from ..text import printable

_VARIABLE = re.compile(r"\$(\w+)")
_PLACES = (*TOKEN_FILES, *(place for store in STORES for place in store.places))
VARIABLES = (*dict.fromkeys(_VARIABLE.findall(" ".join(_PLACES))), "CONDA_EXE")


@dataclass
class CachePlan:
    """What the shared caches add to a box."""

    mounts: list[Mount] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def plan(
    tools: Sequence[str],
    layer: Path | None,
    workspace: str,
    caller: Caller,
    host: HostFolders,
    write_history: GuestWriteHistory,
) -> CachePlan:
    """Plan the caches of these tools, and bring the layer's symlinks up to date. A warm box has no layer yet."""
    caches = CachePlan([Mount(str(layer), OWN, True, True)] if layer else [])
    if "uv" in tools:  # on another mount, uv would warn at each install that it cannot make hard links
        caches.env["UV_LINK_MODE"] = "copy"
    for store in (store for store in STORES if store.tool in tools):
        caches.env[store.variable] = f"{OWN}/{store.name}"
        try:
            if source := _find_on_host(store, workspace, caller, host, write_history):
                caches.mounts.append(Mount(source, f"{HOSTS}/{store.name}", False, True))
                caches.hidden += [path for each in store.hidden for path in glob.glob(f"{glob.escape(source)}/{each}")]
                if layer and not SymlinkFarm(store, source, f"{HOSTS}/{store.name}").populate(layer):
                    caches.notes.append(f"Only {MAX_ENTRIES:,} files of the {store.tool} cache were linked. Prune it.")
        except SandboxError as error:
            caches.notes.append(printable(f"This machine's {store.tool} cache is not used: {error.message}"))
    return caches


def _find_on_host(
    store: CacheStore, workspace: str, caller: Caller, host: HostFolders, write_history: GuestWriteHistory
) -> str | None:
    """Return the real path of a tool's cache, or None if there is none. Raise SandboxError if it is unsafe to share."""
    candidates = (os.path.join(place, store.inner) for place in _expand_places(store.places, caller))
    if not (path := next(filter(os.path.isdir, candidates), None)):
        return None
    source = resolve(path, write_history)
    if why := host.unsafe_to_mount(source):
        raise SandboxError("bad_mount", f"{source} {why}.")
    if any(within(os.path.realpath(token), source) for token in _expand_places(TOKEN_FILES, caller)):
        raise SandboxError("bad_mount", f"{source} is also where Hugging Face keeps your token.")
    if within(source, workspace) or write_history.folder_holding(source):
        raise SandboxError("bad_mount", f"{source} lies in a folder that sandboxed code could write.")
    return source


def _expand_places(places: Sequence[str], caller: Caller) -> Iterator[str]:
    """Fill in the caller's variables and home folder. Skip each place that does not become an absolute path."""
    known = {name: value.partition(",")[0] for name, value in caller.variables.items() if value}
    known["CONDA_BASE"] = os.path.dirname(os.path.dirname(known.get("CONDA_EXE") or caller.python))
    for place in places:
        if known.keys() >= set(_VARIABLE.findall(place)):
            path = _VARIABLE.sub(lambda match: known[match[1]], place)
            if os.path.isabs(path := with_home(path, caller.home)):
                yield path
