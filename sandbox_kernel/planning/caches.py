"""The host's caches of models and packages. A box reads them through symlinks in a writable cache layer."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ..api.messages import Caller
from ..engines import Mount
from ..errors import SandboxError
from ..hostfs.safe_dir import MAX_DEPTH, MAX_ENTRIES, OPEN_FOLDER, opened, replacing_entry
from ..hostfs.symlinks import resolve
from ..policy.folders import HostFolders, with_home, within
from ..policy.host_resources import CACHE_STORES, HOST_CACHES, OWN_CACHES, TOKEN_FILES, CacheStore
from ..store.write_history import GuestWriteHistory
from ..text import printable
from ..wire.records import draft_name

_VARIABLE = re.compile(r"\$(\w+)")
_PLACES = (*TOKEN_FILES, *(place for store in CACHE_STORES for place in store.places))
VARIABLES = (*dict.fromkeys(_VARIABLE.findall(" ".join(_PLACES))), "CONDA_EXE")

_MAX_COPIED_BYTES = 4096
"""Smaller files are copied, because tools rewrite their indexes in place. They replace other files by rename."""
_UNFINISHED_SUFFIXES = (".lock", ".locks", ".incomplete", ".partial", ".tmp")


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
    caches = CachePlan([Mount(str(layer), OWN_CACHES, True, True)] if layer else [])
    if "uv" in tools:  # on another mount, uv would warn at each install that it cannot make hard links
        caches.env["UV_LINK_MODE"] = "copy"
    for store in (store for store in CACHE_STORES if store.tool in tools):
        caches.env[store.variable] = f"{OWN_CACHES}/{store.name}"
        try:
            if source := _find_on_host(store, workspace, caller, host, write_history):
                caches.mounts.append(Mount(source, f"{HOST_CACHES}/{store.name}", False, True))
                caches.hidden += [path for each in store.hidden for path in glob.glob(f"{glob.escape(source)}/{each}")]
                if layer and not _SymlinkFarm(store, source, f"{HOST_CACHES}/{store.name}").populate(layer):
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


class _SymlinkFarm:
    """The symlinks for one cache. The guest sees the host's folder `source` at `guest_path`.

    Every engine can follow symlinks. An overlay would need a recent bubblewrap, and could serve only one sandbox at a
    time. A guest may be writing to the layer during this, so the layer is reached only through descriptors.
    """

    def __init__(self, store: CacheStore, source: str, guest_path: str) -> None:
        self._store = store
        self._source = source
        self._guest_path = guest_path
        self._entries_left = MAX_ENTRIES

    def populate(self, layer: Path) -> bool:
        """Add what the layer lacks, and update its outdated small files. Return False if the cache was too large."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            folder = stack.enter_context(opened(layer, os.O_RDONLY | os.O_DIRECTORY))
            for name in filter(None, (self._store.name, self._store.inner)):
                folder = stack.enter_context(_open_or_create(folder, name))
            self._fill(folder, "", is_fixed=False)
        return self._entries_left > 0

    def _fill(self, folder: int, prefix: str, is_fixed: bool) -> None:
        """Fill one folder of the layer. In one of the cache's `fixed` folders, every file is linked, with no limit."""
        existing = set(os.listdir(folder))
        for entry in list(os.scandir(f"{self._source}/{prefix}")):
            path = prefix + entry.name
            is_new = entry.name not in existing
            self._entries_left -= 1
            if not is_fixed and (self._entries_left <= 0 or not self._is_shared(path)):
                continue
            with contextlib.suppress(OSError):  # a guest may have put anything in the way
                if entry.is_dir(follow_symlinks=False):
                    self._add_folder(folder, entry.name, path, is_new, is_fixed)
                elif not is_fixed and _is_small_file(entry):
                    if is_new or os.lstat(entry.name, dir_fd=folder).st_mtime_ns < entry.stat().st_mtime_ns:
                        _copy_file(entry, folder)
                elif is_new:
                    os.symlink(self._symlink_target(entry, path), entry.name, dir_fd=folder)

    def _add_folder(self, parent: int, name: str, path: str, is_new: bool, is_fixed: bool) -> None:
        if path.count("/") >= MAX_DEPTH:
            return
        if not _matches(path, self._store.fixed):
            with _open_or_create(parent, name) as folder:
                self._fill(folder, f"{path}/", is_fixed)
        elif is_new:
            # A fixed folder is never checked again, so it must appear complete or not at all.
            temporary = draft_name()
            with _open_or_create(parent, temporary) as folder:
                self._fill(folder, f"{path}/", is_fixed=True)
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)

    def _is_shared(self, path: str) -> bool:
        """Return True if the guest should see this entry of the cache."""
        is_listed = "/" in path or _matches(path, self._store.only)
        is_unpacked = self._store.unpacked and os.path.exists(f"{self._source}/{path}/{self._store.unpacked}")
        is_hidden = _matches(path, self._store.hidden) or path.endswith(_UNFINISHED_SUFFIXES)
        return is_listed and not (is_unpacked or is_hidden)

    def _symlink_target(self, entry: os.DirEntry[str], path: str) -> str:
        """Return the target for an entry's symlink. A relative target is kept, so it leads to the layer's own file."""
        if not entry.is_symlink():
            return f"{self._guest_path}/{path}"
        target = os.readlink(entry.path)
        return self._guest_path + target.removeprefix(self._source) if within(target, self._source) else target


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    """Return True if `path` matches a glob pattern, in which `*` does not match a slash."""
    return any(path.count("/") == pattern.count("/") and fnmatchcase(path, pattern) for pattern in patterns)


def _is_small_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file(follow_symlinks=False) and entry.stat().st_size <= _MAX_COPIED_BYTES


def _open_or_create(parent: int, name: str) -> contextlib.AbstractContextManager[int]:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    return opened(name, OPEN_FOLDER, parent)


def _copy_file(entry: os.DirEntry[str], folder: int) -> None:
    data = Path(entry.path).read_bytes()
    status = entry.stat()
    with replacing_entry(folder, entry.name) as temporary:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o755, dir_fd=folder)
        with open(descriptor, "wb") as file:
            file.write(data)
        os.utime(temporary, ns=(status.st_mtime_ns, status.st_mtime_ns), dir_fd=folder, follow_symlinks=False)
