"""The host's caches of models and packages, shown read-only under a layer that lasts."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...api.messages import Caller
from ...engines import Mount
from ...errors import SandboxError
from ...hostfs import underlay
from ...hostfs.links import resolve
from ...hostfs.marks import Marks
from ...hostfs.tree import MAX_ENTRIES, Tree
from ...policy.caches import HOSTS, OWN, STORES, TOKEN_FILES, Store
from ...policy.folders import HostFolders, within
from ...text import printable
from .host import existing_real

_VARIABLE = re.compile(r"\$(\w+)")
_PLACES = (*TOKEN_FILES, *(place for store in STORES for place in store.places))
VARIABLES = (*dict.fromkeys(_VARIABLE.findall(" ".join(_PLACES))), "CONDA_EXE")


@dataclass
class Caches:
    mounts: list[Mount] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def plan(tools: Sequence[str], layer: Path | None, caller: Caller, host: HostFolders, marks: Marks) -> Caches:
    """It also brings the layer up to date. A spare box may have none yet."""
    caches = Caches([Mount(str(layer), OWN, True, True)] if layer else [])
    for store in (store for store in STORES if store.tool in tools):
        caches.env[store.variable] = f"{OWN}/{store.name}"
        try:
            if source := _source(store, caller, host, marks):
                caches.mounts.append(Mount(source, f"{HOSTS}/{store.name}", False, True))
                caches.hidden += existing_real(f"{source}/{name}" for name in store.hidden)
                if layer:
                    _lay(store, source, layer)
        except SandboxError as error:
            caches.notes.append(printable(f"This machine's {store.tool} cache is not used: {error.message}"))
    return caches


def _source(store: Store, caller: Caller, host: HostFolders, marks: Marks) -> str | None:
    places = (os.path.join(place, store.inner) for place in _expanded(store.places, caller))
    if not (written := next(filter(os.path.isdir, places), None)):
        return None
    source = resolve(written, marks)
    why = host.unsafe_to_mount(source)
    if any(within(os.path.realpath(path), source) for path in _expanded(TOKEN_FILES, caller)):
        why = "is also where Hugging Face keeps your token"
    if marks.folder_holding(source):
        why = "lies in a folder that sandboxed code could write"
    if why:
        raise SandboxError("bad_mount", f"{source} {why}.")
    return source


def _expanded(places: Sequence[str], caller: Caller) -> Iterator[str]:
    known = {name: value.partition(",")[0] for name, value in caller.variables.items() if value}
    known["CONDA_BASE"] = os.path.dirname(os.path.dirname(known.get("CONDA_EXE") or caller.python))
    for place in places:
        if known.keys() >= set(_VARIABLE.findall(place)):
            path = _VARIABLE.sub(lambda match: known[match[1]], place)
            if os.path.isabs(path := caller.home + path[1:] if path.startswith("~/") else path):
                yield path


def _lay(store: Store, source: str, layer: Path) -> None:
    try:
        with Tree(os.path.realpath(layer)) as tree:
            top = f"{store.name}/{store.inner}".rstrip("/")
            underlay.lay(store, source, f"{HOSTS}/{store.name}", tree, top)
    except OSError as error:
        raise SandboxError("bad_mount", f"{error.filename or source}: {error.strerror}.") from None
    except SandboxError:
        raise SandboxError("too_large", f"{source} has more than {MAX_ENTRIES:,} files. Prune it.") from None
