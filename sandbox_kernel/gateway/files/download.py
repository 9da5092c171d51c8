"""Copying a guest's files to the host.

Only regular files and folders are made, below the target and through no link. What is in the way is found before
anything is written. It is replaced only on request, and is then saved first.
"""

import os
import posixpath
import shutil
import threading

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...hostfs.replaced import Saved
from ...hostfs.tree import MAX_DEPTH, MAX_ENTRIES, Draft, Stamp, Tree
from ...policy.hooks import ENVIRONMENT_MARKS
from ...text import format_size
from .guest import GuestFiles
from .hosting import RUN_BY_HOST, Bounds, on_host
from .replies import Entry, Reply, failure, shown, spelled
from .tally import PIECE, Tally, each

_NOT_COPIED = {"link": "it is a link", "other": "it is a pipe, a socket or a device"}
_MODE = 0o775
"""The guest does not get to let everybody write."""


class Download:
    """Paths are relative to the source and to the target, which are themselves the empty path."""

    def __init__(self, files: GuestFiles, source: str, bounds: Bounds, saved: Saved | None, tally: Tally) -> None:
        """With nowhere to save files, none is replaced."""
        self.target = bounds.top
        self._files, self._source, self._bounds, self._saved, self._tally = files, source, bounds, saved, tally
        self._present: dict[str, Stamp | None] = {}
        self._room = files.plan.disk
        self._saving = threading.Lock()

    async def run(self, is_a_folder: bool) -> None:
        """`is_a_folder` says that the target is one, even if it is not there yet."""
        found = await self._list()
        with on_host(self.target):
            self._tree = await to_thread_uncancellable(self._open, found[""].kind == "file", is_a_folder)
        with self._tree:
            wanted = await to_thread_uncancellable(self._choose, found)
            self._tally.total = sum(entry.size for entry in wanted.values())
            self._require_room(self._tally.total)
            folders = {path: e for path, e in wanted.items() if e.kind == "folder" and not self._present[path]}
            await to_thread_uncancellable(self._make_folders, folders)
            await each((path for path, entry in wanted.items() if entry.kind == "file"), self._fetch)
            await to_thread_uncancellable(self._make_folders, folders)  # filling them has changed their times

    async def _list(self) -> dict[str, Entry]:
        top, full = await self._files.stat(self._source), self._files.full(self._source)
        if top.kind in _NOT_COPIED:
            raise failure(Reply(errno="ENXIO", path=spelled(full)), self._files.plan)
        if top.kind == "file":
            return {"": top}
        found, truncated = await self._files.walk(self._source, MAX_DEPTH + 1)
        if truncated or any(path.count("/") >= MAX_DEPTH for path in found):
            raise SandboxError(
                "too_large",
                f"{shown(full)} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep.",
                "Download it in parts, or pack it with tar first.",
            )
        return {"": top, **found}

    def _open(self, is_file: bool, is_a_folder: bool) -> Tree:
        """The nearest folder above the target that exists."""
        if is_file and (is_a_folder or os.path.isdir(self.target)):
            self.target = os.path.join(self.target, os.path.basename(os.path.normpath(self._files.full(self._source))))
        self._bounds.require_writable(self.target)
        base = os.path.dirname(self.target)
        while not os.path.lexists(base):
            base = os.path.dirname(base)
        self._room = min(self._room, shutil.disk_usage(base).free)
        self._below = os.path.relpath(self.target, base)
        return Tree(base)

    def _choose(self, found: dict[str, Entry]) -> dict[str, Entry]:
        wanted: dict[str, Entry] = {}
        for path, entry in found.items():
            folder = posixpath.dirname(path)
            if path and folder not in wanted:
                continue
            with on_host(full := _below(self.target, path)):
                there = self._tree.stamp(_below(self._below, path)) if not path or self._present[folder] else None
                why = path and (_NOT_COPIED.get(entry.kind) or self._bounds.unwritable(full, bool(there)))
            if path and any(f"{path}/{mark}" in found for mark in ENVIRONMENT_MARKS):
                why = RUN_BY_HOST
            if why := why or "it could not be listed" * entry.unreadable:
                self._tally.skip(path, why)
                continue
            if there:
                self._require_replaceable(full, entry, there)
            wanted[path], self._present[path] = entry, there
        return wanted

    def _require_replaceable(self, full: str, entry: Entry, there: Stamp) -> None:
        if entry.kind == "folder" and there.is_folder:
            return
        if entry.kind == "folder" or not (there.is_file or there.is_link):
            message = f"{shown(full)} is there already, and is not a {entry.kind}."
            raise SandboxError("file_exists", message, "Move it away, or choose another target.")
        if not self._saved:
            message = f"{shown(full)} is there already."
            raise SandboxError("file_exists", message, "Choose another target, or pass `overwrite`.")

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise SandboxError(
                "no_space",
                f"The download is {format_size(size)}, and there is room for {format_size(self._room)}.",
                "It must fit both on the host's disk and within `disk` in sandbox.toml.",
            )

    def _make_folders(self, folders: dict[str, Entry]) -> None:
        for path, entry in folders.items():
            with on_host(_below(self.target, path)):
                self._tree.make_folder(_below(self._below, path))
                self._tree.adjust_folder(_below(self._below, path), entry.mode & _MODE, entry.modified)

    async def _fetch(self, path: str) -> None:
        place, drafts, held = _below(self._below, path), list[Draft](), bytearray()

        def store(is_last: bool) -> None:
            with on_host(_below(self.target, path)):
                if not drafts:
                    drafts.append(self._tree.draft(place, entry.mode & _MODE, entry.modified))
                drafts[0].write(held)
                held.clear()
                if is_last:
                    if self._saved:
                        with self._saving:
                            self._saved.keep(self._tree, place, self._present[path])
                    drafts[0].place(self._present[path])
                    drafts.pop().close()

        try:
            async with self._files.read(_below(self._source, path)) as (entry, pieces):
                self._require_room(entry.size)  # it may have grown since it was listed
                self._room -= entry.size
                async for piece in pieces:
                    held += piece
                    if len(held) >= PIECE:
                        await to_thread_uncancellable(store, False)
                    await self._tally.advance(len(piece))
            await to_thread_uncancellable(store, True)
            self._tally.files += 1
        finally:
            for draft in drafts:
                await to_thread_uncancellable(draft.close)


def _below(top: str, path: str) -> str:
    return posixpath.join(top, path) if path else top
