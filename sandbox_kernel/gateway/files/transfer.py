"""Running a transfer's files side by side, and keeping count of them."""

import asyncio
import contextlib
import io
import os
import posixpath
import shutil
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from ...aio import to_thread_uncancellable
from ...api.files import SkippedFile, Transfer
from ...api.messages import Event
from ...errors import SandboxError
from ...hostfs.safe_dir import MAX_DEPTH, MAX_ENTRIES, AtomicFile, FileStat, SafeDir
from ...hostfs.transaction import Backup
from ...policy.autorun_files import ENVIRONMENT_MARKS
from ...policy.folders import within
from ...text import format_size
from ..box.guest_files import FileReply, FileToWrite, GuestEntry, GuestFiles, escape_path, file_error, printable_path
from .host_access import RUN_BY_HOST, AllowedPaths, translate_host_errors

T = TypeVar("T")

CHUNK_SIZE = 1 << 20
"""What a thread reads or writes at a time. None ever waits for a guest, which could then hold them all."""
_AT_ONCE = 4
_EVERY = 0.1
_MAX_SKIPPED = 100


class TransferProgress:
    def __init__(self, emit: Callable[[Event], Awaitable[None]] | None = None) -> None:
        self.files = self.size = self.total = self._skipped_count = 0
        self._skipped: list[SkippedFile] = []
        self._emit, self._next = emit, 0.0

    def skip(self, path: str, why: str) -> None:
        self._skipped_count += 1
        if len(self._skipped) < _MAX_SKIPPED:
            self._skipped.append(SkippedFile(escape_path(path), why))

    async def advance(self, size: int) -> None:
        self.size += size
        if self._emit and self.size < self.total and time.monotonic() >= self._next:
            self._next = time.monotonic() + _EVERY
            await self._emit(Event(done=self.size, total=self.total))

    async def finish(self) -> None:
        """Only this event has `done` equal to `total`."""
        if self._emit:
            await self._emit(Event(done=self.size, total=self.size))

    def describe(self, source: str, target: str) -> Transfer:
        return Transfer(
            source=source,
            target=target,
            files=self.files,
            size=self.size,
            skipped=self._skipped,
            skipped_count=self._skipped_count,
        )


async def for_each_concurrently(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """A few at once. The first failure stops the rest."""

    async def worker() -> None:
        for item in pending:
            await work(item)

    pending = iter(items)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_AT_ONCE):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def upload(files: GuestFiles, bounds: AllowedPaths, target: str, tally: TransferProgress) -> str:
    """Returns the target, with the file's name after it if it was a folder to put that in."""
    folder, name = os.path.split(bounds.top)
    with translate_host_errors(bounds.top):
        tree = await to_thread_uncancellable(SafeDir, folder)
    with tree, translate_host_errors(bounds.top):
        stamp = await to_thread_uncancellable(tree.stat, name or ".")
        if stamp is None:
            raise SandboxError(
                "no_such_file", f"There is no {printable_path(bounds.top)} on the host.", "Check the path."
            )
        there = await files.find(target)
        if stamp.is_folder:
            await _upload_folder(files, bounds, target, stamp, there.path if there else None, tally)
            return target
        if not stamp.is_file:
            raise SandboxError(
                "not_a_file", f"{printable_path(bounds.top)} is a pipe, a socket or a device.", "Name a file."
            )
        if target.endswith("/") or (there and there.kind == "folder"):
            target = posixpath.join(target, name)
        require_room(files, {name: stamp}, tally)
        await upload_entry(files, tree, name, stamp, target, tally)
    return target


async def _upload_folder(
    files: GuestFiles, bounds: AllowedPaths, target: str, top: FileStat, really: str | None, tally: TransferProgress
) -> None:
    async def send_one(path: str) -> None:
        try:
            await upload_entry(files, tree, path, found[path], posixpath.join(target, path), tally)
        except (FileNotFoundError, PermissionError) as error:
            tally.skip(path, f"it could not be read ({error.strerror})")

    with await to_thread_uncancellable(SafeDir, bounds.top) as tree:
        found, _ = await to_thread_uncancellable(list_uploadable, tree, bounds, lambda path: False, tally.skip)
        require_room(files, found, tally)
        if really:
            _require_unprotected(files, really, found)
        folders = {posixpath.join(target, path): stamp for path, stamp in found.items() if stamp.is_folder}
        await files.mkdir(target, None if really else top.mode)
        for path, stamp in folders.items():
            await files.mkdir(path, stamp.mode, exact=True)
        await for_each_concurrently((path for path, stamp in found.items() if not stamp.is_folder), send_one)
    folders |= {} if really else {target: top}
    await for_each_concurrently(folders, lambda path: files.mkdir(path, modified=folders[path].modified))


def list_uploadable(
    tree: SafeDir, bounds: AllowedPaths, ignore: Callable[[str], bool], skip: Callable[[str, str], None]
) -> tuple[dict[str, FileStat], list[str]]:
    """Blocks. What can be copied, and the folders that could not be listed, each with a slash at its end."""

    def is_left_out(path: str) -> bool:
        if why := bounds.unreadable(os.path.join(tree.path, path)):
            skip(path, why)
        return bool(why) or ignore(path)

    found, unreadable = tree.listing(is_left_out)
    if "" in unreadable:
        raise SandboxError(
            "permission_denied", f"{printable_path(tree.path)} on the host cannot be listed.", "Check its mode."
        )
    for folder in unreadable:
        skip(folder, "it could not be listed")
    for path in [path for path, stamp in found.items() if not (stamp.is_file or stamp.is_folder or stamp.is_symlink)]:
        skip(path, "it is a pipe, a socket or a device")
        del found[path]
    return found, unreadable


def require_room(files: GuestFiles, found: Mapping[str, FileStat], tally: TransferProgress) -> None:
    tally.total = sum(stamp.size for stamp in found.values() if stamp.is_file)
    if tally.total > files.plan.disk:
        message = f"That is {format_size(tally.total)}, and the sandbox may hold {format_size(files.plan.disk)}."
        raise SandboxError("no_space", message, "Raise `disk` in sandbox.toml, or share it with `mount`.")


async def upload_entry(
    files: GuestFiles, tree: SafeDir, path: str, stamp: FileStat, target: str, tally: TransferProgress
) -> None:
    """A file or a link. The host's failures are left as OSError. What is appended meanwhile is left out."""

    def begin() -> tuple[io.BufferedReader, FileStat, bytes]:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tree.open(path))
            now = FileStat.of(os.fstat(file.fileno()))
            first = file.read(min(now.size, CHUNK_SIZE))
            stack.pop_all()
        return file, now, first

    async def pieces(piece: bytes, left: int) -> AsyncIterator[bytes]:
        while left:
            if not (piece := piece or await to_thread_uncancellable(file.read, min(left, CHUNK_SIZE))):
                raise SandboxError("changed", f"{printable_path(path)} shrank while it was being read.", "Try again.")
            yield piece
            await tally.advance(len(piece))
            piece, left = b"", left - len(piece)

    if stamp.is_symlink:
        await files.symlink(target, await to_thread_uncancellable(tree.read_symlink, path))
    else:
        file, now, first = await to_thread_uncancellable(begin)
        with file:
            await files.write(FileToWrite(target, pieces(first, now.size), now.mode, now.modified, exact=True))
    tally.files += 1


def _require_unprotected(files: GuestFiles, really: str, found: Mapping[str, FileStat]) -> None:
    """The guest would refuse it too, but halfway."""
    for mount in files.plan.mounts:
        if not mount.writable and within(mount.target, really) and os.path.relpath(mount.target, really) in found:
            raise file_error(
                FileReply(errno="EROFS", path=escape_path(mount.target), real_path=escape_path(mount.target)),
                files.plan,
            )


_NOT_COPIED = {"link": "it is a link", "other": "it is a pipe, a socket or a device"}
_MODE = 0o775
"""The guest does not get to let everybody write."""


class Download:
    """Paths are relative to the source and to the target, which are themselves the empty path."""

    def __init__(
        self, files: GuestFiles, source: str, bounds: AllowedPaths, saved: Backup | None, tally: TransferProgress
    ) -> None:
        """With nowhere to save files, none is replaced."""
        self.target = bounds.top
        self._files, self._source, self._bounds, self._saved, self._tally = files, source, bounds, saved, tally
        self._present: dict[str, FileStat | None] = {}
        self._room = files.plan.disk
        self._saving = threading.Lock()

    async def run(self, is_a_folder: bool) -> None:
        """`is_a_folder` says that the target is one, even if it is not there yet."""
        found = await self._list()
        with translate_host_errors(self.target):
            self._tree = await to_thread_uncancellable(self._open, found[""].kind == "file", is_a_folder)
        with self._tree:
            wanted = await to_thread_uncancellable(self._choose, found)
            self._tally.total = sum(entry.size for entry in wanted.values())
            self._require_room(self._tally.total)
            folders = {path: e for path, e in wanted.items() if e.kind == "folder" and not self._present[path]}
            await to_thread_uncancellable(self._make_folders, folders)
            await for_each_concurrently((path for path, entry in wanted.items() if entry.kind == "file"), self._fetch)
            await to_thread_uncancellable(self._make_folders, folders)  # filling them has changed their times

    async def _list(self) -> dict[str, GuestEntry]:
        top, full = await self._files.stat(self._source), self._files.absolute(self._source)
        if top.kind in _NOT_COPIED:
            raise file_error(FileReply(errno="ENXIO", path=escape_path(full)), self._files.plan)
        if top.kind == "file":
            return {"": top}
        found, truncated = await self._files.walk(self._source, MAX_DEPTH + 1)
        if truncated or any(path.count("/") >= MAX_DEPTH for path in found):
            raise SandboxError(
                "too_large",
                f"{printable_path(full)} has more than {MAX_ENTRIES:,} files, or folders nested {MAX_DEPTH} deep.",
                "Download it in parts, or pack it with tar first.",
            )
        return {"": top, **found}

    def _open(self, is_file: bool, is_a_folder: bool) -> SafeDir:
        """The nearest folder above the target that exists."""
        if is_file and (is_a_folder or os.path.isdir(self.target)):
            self.target = os.path.join(
                self.target, os.path.basename(os.path.normpath(self._files.absolute(self._source)))
            )
        self._bounds.require_writable(self.target)
        base = os.path.dirname(self.target)
        while not os.path.lexists(base):
            base = os.path.dirname(base)
        self._room = min(self._room, shutil.disk_usage(base).free)
        self._below = os.path.relpath(self.target, base)
        return SafeDir(base)

    def _choose(self, found: dict[str, GuestEntry]) -> dict[str, GuestEntry]:
        wanted: dict[str, GuestEntry] = {}
        for path, entry in found.items():
            folder = posixpath.dirname(path)
            if path and folder not in wanted:
                continue
            with translate_host_errors(full := _below(self.target, path)):
                there = self._tree.stat(_below(self._below, path)) if not path or self._present[folder] else None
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

    def _require_replaceable(self, full: str, entry: GuestEntry, there: FileStat) -> None:
        if entry.kind == "folder" and there.is_folder:
            return
        if entry.kind == "folder" or not (there.is_file or there.is_symlink):
            message = f"{printable_path(full)} is there already, and is not a {entry.kind}."
            raise SandboxError("file_exists", message, "Move it away, or choose another target.")
        if not self._saved:
            message = f"{printable_path(full)} is there already."
            raise SandboxError("file_exists", message, "Choose another target, or pass `overwrite`.")

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise SandboxError(
                "no_space",
                f"The download is {format_size(size)}, and there is room for {format_size(self._room)}.",
                "It must fit both on the host's disk and within `disk` in sandbox.toml.",
            )

    def _make_folders(self, folders: dict[str, GuestEntry]) -> None:
        for path, entry in folders.items():
            with translate_host_errors(_below(self.target, path)):
                self._tree.make_folder(_below(self._below, path))
                self._tree.set_folder_metadata(_below(self._below, path), entry.mode & _MODE, entry.modified)

    async def _fetch(self, path: str) -> None:
        place, drafts, held = _below(self._below, path), list[AtomicFile](), bytearray()

        def store(is_last: bool) -> None:
            with translate_host_errors(_below(self.target, path)):
                if not drafts:
                    drafts.append(self._tree.atomic_file(place, entry.mode & _MODE, entry.modified))
                drafts[0].write(held)
                held.clear()
                if is_last:
                    if self._saved:
                        with self._saving:
                            self._saved.save(self._tree, place, self._present[path])
                    drafts[0].commit(self._present[path])
                    drafts.pop().close()

        try:
            async with self._files.read(_below(self._source, path)) as (entry, pieces):
                self._require_room(entry.size)  # it may have grown since it was listed
                self._room -= entry.size
                async for piece in pieces:
                    held += piece
                    if len(held) >= CHUNK_SIZE:
                        await to_thread_uncancellable(store, False)
                    await self._tally.advance(len(piece))
            await to_thread_uncancellable(store, True)
            self._tally.files += 1
        finally:
            for draft in drafts:
                await to_thread_uncancellable(draft.close)


def _below(top: str, path: str) -> str:
    return posixpath.join(top, path) if path else top
