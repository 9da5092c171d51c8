"""The host's caches of models and packages, shown read-only under a layer that lasts."""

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
class Caches:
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
    marks: GuestWriteHistory,
) -> Caches:
    """It also brings the layer up to date. A spare box may have none yet."""
    caches = Caches([Mount(str(layer), OWN, True, True)] if layer else [])
    if "uv" in tools:  # the cache is another mount, so it would warn at each install that it cannot link
        caches.env["UV_LINK_MODE"] = "copy"
    for store in (store for store in STORES if store.tool in tools):
        caches.env[store.variable] = f"{OWN}/{store.name}"
        try:
            if source := _source(store, workspace, caller, host, marks):
                caches.mounts.append(Mount(source, f"{HOSTS}/{store.name}", False, True))
                caches.hidden += [path for each in store.hidden for path in glob.glob(f"{glob.escape(source)}/{each}")]
                if layer and not SymlinkFarm(store, source, f"{HOSTS}/{store.name}").populate(layer):
                    caches.notes.append(f"Only {MAX_ENTRIES:,} files of the {store.tool} cache were linked. Prune it.")
        except SandboxError as error:
            caches.notes.append(printable(f"This machine's {store.tool} cache is not used: {error.message}"))
    return caches


def _source(
    store: CacheStore, workspace: str, caller: Caller, host: HostFolders, marks: GuestWriteHistory
) -> str | None:
    places = (os.path.join(place, store.inner) for place in _expanded(store.places, caller))
    if not (written := next(filter(os.path.isdir, places), None)):
        return None
    source = resolve(written, marks)
    if not (why := host.unsafe_to_mount(source)):
        if any(within(os.path.realpath(path), source) for path in _expanded(TOKEN_FILES, caller)):
            why = "is also where Hugging Face keeps your token"
        elif within(source, workspace) or marks.folder_holding(source):
            why = "lies in a folder that sandboxed code could write"
        else:
            return source
    raise SandboxError("bad_mount", f"{source} {why}.")


def _expanded(places: Sequence[str], caller: Caller) -> Iterator[str]:
    known = {name: value.partition(",")[0] for name, value in caller.variables.items() if value}
    known["CONDA_BASE"] = os.path.dirname(os.path.dirname(known.get("CONDA_EXE") or caller.python))
    for place in places:
        if known.keys() >= set(_VARIABLE.findall(place)):
            path = _VARIABLE.sub(lambda match: known[match[1]], place)
            if os.path.isabs(path := with_home(path, caller.home)):
                yield path
