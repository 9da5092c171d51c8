"""Laying a read-only folder under a writable one with links, which every engine can follow.

An overlay would need a recent bubblewrap, and could serve only one sandbox at a time. Guests write the layer, even
meanwhile, so it is reached only through descriptors.
"""

import contextlib
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..policy.caches import CacheStore
from ..policy.folders import within
from ..wire.records import draft_name
from .safe_dir import MAX_DEPTH, MAX_ENTRIES

_SMALL = 4096
"""A file up to this size is copied. Tools rewrite their indexes in place, and replace all else by renaming."""
_UNFINISHED = (".lock", ".locks", ".incomplete", ".partial", ".tmp")


class SymlinkFarm:
    def __init__(self, store: CacheStore, source: str, shown_at: str) -> None:
        """The guest sees `source` at `shown_at`."""
        self._store, self._source, self._shown_at = store, source, shown_at
        self._left = MAX_ENTRIES

    def populate(self, layer: Path) -> bool:
        """Add what it lacks, and renew small files that are older. False if there was too much to look through."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(os.close, folder := os.open(layer, os.O_RDONLY | os.O_DIRECTORY))
            for name in filter(None, (self._store.name, self._store.inner)):
                folder = stack.enter_context(_entered(folder, name))
            self._fill(folder, "", is_fixed=False)
        return self._left > 0

    def _fill(self, folder: int, prefix: str, is_fixed: bool) -> None:
        present = set(os.listdir(folder))
        for entry in list(os.scandir(f"{self._source}/{prefix}")):
            path, is_new = prefix + entry.name, entry.name not in present
            self._left -= 1
            if not is_fixed and (self._left <= 0 or not self._is_wanted(path)):
                continue
            with contextlib.suppress(OSError):  # a guest may have put anything in the way
                if entry.is_dir(follow_symlinks=False):
                    self._add_folder(folder, entry.name, path, is_new, is_fixed)
                elif not is_fixed and entry.is_file(follow_symlinks=False) and entry.stat().st_size <= _SMALL:
                    if is_new or os.lstat(entry.name, dir_fd=folder).st_mtime_ns < entry.stat().st_mtime_ns:
                        _copy(entry, folder)
                elif is_new:
                    os.symlink(self._link_text(entry, path), entry.name, dir_fd=folder)

    def _add_folder(self, parent: int, name: str, path: str, is_new: bool, is_fixed: bool) -> None:
        begins = _matches(path, self._store.fixed)
        if path.count("/") < MAX_DEPTH and (is_new or not begins):
            with _entered(parent, made := draft_name() if begins else name) as folder:
                self._fill(folder, f"{path}/", is_fixed or begins)
            if begins:  # it is never looked at again, so it appears whole or not at all
                os.rename(made, name, src_dir_fd=parent, dst_dir_fd=parent)

    def _is_wanted(self, path: str) -> bool:
        is_listed = "/" in path or _matches(path, self._store.only)
        is_unpacked = self._store.unpacked and os.path.exists(f"{self._source}/{path}/{self._store.unpacked}")
        return is_listed and not (is_unpacked or _matches(path, self._store.hidden) or path.endswith(_UNFINISHED))

    def _link_text(self, entry: os.DirEntry[str], path: str) -> str:
        """A relative link stays as it is, so that it leads to the layer's own file where there is one."""
        if not entry.is_symlink():
            return f"{self._shown_at}/{path}"
        text = os.readlink(entry.path)
        return self._shown_at + text.removeprefix(self._source) if within(text, self._source) else text


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(path.count("/") == pattern.count("/") and fnmatchcase(path, pattern) for pattern in patterns)


@contextlib.contextmanager
def _entered(parent: int, name: str) -> Iterator[int]:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def _copy(entry: os.DirEntry[str], folder: int) -> None:
    data, found = Path(entry.path).read_bytes(), entry.stat()
    descriptor = os.open(
        name := draft_name(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, found.st_mode & 0o755, dir_fd=folder
    )
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.utime(name, ns=(found.st_mtime_ns, found.st_mtime_ns), dir_fd=folder, follow_symlinks=False)
        os.replace(name, entry.name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise
