"""Upload and download files and folders, several files at a time, and report the progress."""

import contextlib
import io
import os
import posixpath
import shutil
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from ...aio import for_each_concurrently, to_thread_uncancellable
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

_CHUNK_SIZE = 1 << 20
"""How much a thread reads or writes at a time. No thread ever waits for a guest, which could then block them all."""
_REPORT_INTERVAL = 0.1
_MAX_SKIPPED = 100
_SPECIAL_FILE = "it is a pipe, a socket or a device"
_NOT_DOWNLOADED = {"link": "it is a link", "other": _SPECIAL_FILE}
_MODE_MASK = 0o775
"""A guest cannot make a downloaded file writable by everybody."""


class TransferProgress:
    """The counts of one transfer. With `emit`, it also sends progress events to the caller."""

    def __init__(self, emit: Callable[[Event], Awaitable[None]] | None = None) -> None:
        self.files = 0
        self.size = 0
        """The bytes that have been copied."""
        self.total = 0
        self._skipped: list[SkippedFile] = []
        self._skipped_count = 0
        self._emit = emit
        self._next_report = 0.0

    def skip(self, path: str, reason: str) -> None:
        self._skipped_count += 1
        if len(self._skipped) < _MAX_SKIPPED:
            self._skipped.append(SkippedFile(escape_path(path), reason))

    async def advance(self, size: int) -> None:
        self.size += size
        if self._emit and self.size < self.total and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_INTERVAL
            await self._emit(Event(done=self.size, total=self.total))

    async def finish(self) -> None:
        """Send the last progress event, which is the only one with `done` equal to `total`."""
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


async def upload(files: GuestFiles, allowed: AllowedPaths, target: str, progress: TransferProgress) -> str:
    """Copy `allowed.top` from the host to `target` in the guest. Return the path that it got there.

    A file that is uploaded to a folder keeps its name inside that folder.
    """
    folder, name = os.path.split(allowed.top)
    with translate_host_errors(allowed.top):
        directory = await to_thread_uncancellable(SafeDir, folder)
    with directory, translate_host_errors(allowed.top):
        entry = await to_thread_uncancellable(directory.stat, name or ".")
        if entry is None:
            raise SandboxError(
                "no_such_file", f"There is no {printable_path(allowed.top)} on the host.", "Check the path."
            )
        existing = await files.find(target)
        if entry.is_folder:
            await _upload_folder(files, allowed, target, entry, existing.path if existing else None, progress)
            return target
        if not entry.is_file:
            raise SandboxError(
                "not_a_file", f"{printable_path(allowed.top)} is a pipe, a socket or a device.", "Name a file."
            )
        if target.endswith("/") or (existing and existing.kind == "folder"):
            target = posixpath.join(target, name)
        require_room(files, {name: entry}, progress)
        await upload_entry(files, directory, name, entry, target, progress)
    return target


async def _upload_folder(
    files: GuestFiles,
    allowed: AllowedPaths,
    target: str,
    top: FileStat,
    real_target: str | None,
    progress: TransferProgress,
) -> None:
    """Copy a folder's content into `target`. `real_target` is the real path of that, or None if it is missing."""

    async def send_one(path: str) -> None:
        try:
            await upload_entry(files, directory, path, found[path], posixpath.join(target, path), progress)
        except (FileNotFoundError, PermissionError) as error:
            progress.skip(path, f"it could not be read ({error.strerror})")

    with await to_thread_uncancellable(SafeDir, allowed.top) as directory:
        found, _ = await to_thread_uncancellable(list_uploadable, directory, allowed, lambda path: False, progress.skip)
        require_room(files, found, progress)
        if real_target:
            _require_unprotected(files, real_target, found)
        folders = {posixpath.join(target, path): entry for path, entry in found.items() if entry.is_folder}
        await files.mkdir(target, None if real_target else top.mode)
        for path, entry in folders.items():
            await files.mkdir(path, entry.mode, exact=True)
        await for_each_concurrently((path for path, entry in found.items() if not entry.is_folder), send_one)
    if not real_target:
        folders[target] = top
    # Set the folders' times last, because filling a folder changes its time.
    await for_each_concurrently(folders, lambda path: files.mkdir(path, modified=folders[path].modified))


def list_uploadable(
    directory: SafeDir, allowed: AllowedPaths, ignore: Callable[[str], bool], skip: Callable[[str, str], None]
) -> tuple[dict[str, FileStat], list[str]]:
    """List what can be uploaded from a folder, and call `skip` with each other path and the reason. This blocks.

    Also return the subfolders that could not be listed, each with a slash at its end.
    """

    def is_left_out(path: str) -> bool:
        if reason := allowed.unreadable(os.path.join(directory.path, path)):
            skip(path, reason)
        return bool(reason) or ignore(path)

    found, unreadable = directory.listing(is_left_out)
    if "" in unreadable:
        raise SandboxError(
            "permission_denied", f"{printable_path(directory.path)} on the host cannot be listed.", "Check its mode."
        )
    for folder in unreadable:
        skip(folder, "it could not be listed")
    for path in [path for path, entry in found.items() if entry.is_special]:
        skip(path, _SPECIAL_FILE)
        del found[path]
    return found, unreadable


def require_room(files: GuestFiles, found: Mapping[str, FileStat], progress: TransferProgress) -> None:
    """Set the transfer's total size. Raise SandboxError if it is more than the sandbox may write."""
    progress.total = sum(entry.size for entry in found.values() if entry.is_file)
    if progress.total > files.plan.disk:
        message = f"That is {format_size(progress.total)}, and the sandbox may hold {format_size(files.plan.disk)}."
        raise SandboxError("no_space", message, "Raise `disk` in sandbox.toml, or share it with `mount`.")


async def upload_entry(
    files: GuestFiles, directory: SafeDir, path: str, entry: FileStat, target: str, progress: TransferProgress
) -> None:
    """Upload one file or symlink, without any bytes that are appended meanwhile. The host's failures raise OSError."""

    def begin() -> tuple[io.BufferedReader, FileStat, bytes]:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(directory.open(path))
            opened = FileStat.of(os.fstat(file.fileno()))
            first = file.read(min(opened.size, _CHUNK_SIZE))
            stack.pop_all()
        return file, opened, first

    async def pieces(piece: bytes, left: int) -> AsyncIterator[bytes]:
        while left:
            piece = piece or await to_thread_uncancellable(file.read, min(left, _CHUNK_SIZE))
            if not piece:
                raise SandboxError("changed", f"{printable_path(path)} shrank while it was being read.", "Try again.")
            yield piece
            await progress.advance(len(piece))
            left -= len(piece)
            piece = b""

    if entry.is_symlink:
        await files.symlink(target, await to_thread_uncancellable(directory.read_symlink, path))
    else:
        file, opened, first = await to_thread_uncancellable(begin)
        with file:
            await files.write(FileToWrite(target, pieces(first, opened.size), opened.mode, opened.modified, exact=True))
    progress.files += 1


def _require_unprotected(files: GuestFiles, real_target: str, found: Mapping[str, FileStat]) -> None:
    """Refuse an upload that would write to a read-only mount. The guest would refuse it too, but only halfway."""
    for mount in files.plan.mounts:
        if (
            not mount.writable
            and within(mount.target, real_target)
            and os.path.relpath(mount.target, real_target) in found
        ):
            path = escape_path(mount.target)
            raise file_error(FileReply(errno="EROFS", path=path, real_path=path), files.plan)


class Download:
    """One copy of a guest's file or folder to `allowed.top` on the host.

    Inside this class, a path is relative to both the source and the target, and "" stands for those themselves.
    """

    def __init__(
        self, files: GuestFiles, source: str, allowed: AllowedPaths, backup: Backup | None, progress: TransferProgress
    ) -> None:
        """Without a `backup` for the host's files, none of them is replaced."""
        self.target = allowed.top
        """The path on the host. For a file that is downloaded to a folder, `run` adds its name."""
        self._files = files
        self._source = source
        self._allowed = allowed
        self._backup = backup
        self._progress = progress
        self._existing: dict[str, FileStat | None] = {}
        """What the host had at each path when the download was planned."""
        self._room = files.plan.disk
        self._backup_lock = threading.Lock()

    async def run(self, is_a_folder: bool) -> None:
        """Do the download. `is_a_folder` says that the target is a folder, even if it does not exist yet."""
        found = await self._list()
        with translate_host_errors(self.target):
            self._directory = await to_thread_uncancellable(self._open, found[""].kind == "file", is_a_folder)
        with self._directory:
            wanted = await to_thread_uncancellable(self._choose, found)
            self._progress.total = sum(entry.size for entry in wanted.values())
            self._require_room(self._progress.total)
            folders = {path: e for path, e in wanted.items() if e.kind == "folder" and not self._existing[path]}
            await to_thread_uncancellable(self._make_folders, folders)
            await for_each_concurrently((path for path, entry in wanted.items() if entry.kind == "file"), self._fetch)
            await to_thread_uncancellable(self._make_folders, folders)  # filling them has changed their times

    async def _list(self) -> dict[str, GuestEntry]:
        top = await self._files.stat(self._source)
        full = self._files.absolute(self._source)
        if top.kind in _NOT_DOWNLOADED:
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
        """Settle the target's path and check it. Open the nearest existing folder above it."""
        if is_file and (is_a_folder or os.path.isdir(self.target)):
            self.target = os.path.join(
                self.target, os.path.basename(os.path.normpath(self._files.absolute(self._source)))
            )
        self._allowed.require_writable(self.target)
        base = os.path.dirname(self.target)
        while not os.path.lexists(base):
            base = os.path.dirname(base)
        self._room = min(self._room, shutil.disk_usage(base).free)
        self._relative_target = os.path.relpath(self.target, base)
        return SafeDir(base)

    def _choose(self, found: dict[str, GuestEntry]) -> dict[str, GuestEntry]:
        """Return the entries to download, and report the others as skipped. Raise if one cannot replace a host file."""
        wanted: dict[str, GuestEntry] = {}
        for path, entry in found.items():
            folder = posixpath.dirname(path)
            if path and folder not in wanted:
                continue
            full = _join(self.target, path)
            reason = None
            existing = None
            with translate_host_errors(full):
                if not path or self._existing[folder]:
                    existing = self._directory.stat(_join(self._relative_target, path))
                if path:
                    reason = _NOT_DOWNLOADED.get(entry.kind) or self._allowed.unwritable(full, bool(existing))
            if path and any(f"{path}/{mark}" in found for mark in ENVIRONMENT_MARKS):
                reason = RUN_BY_HOST
            if reason or entry.unreadable:
                self._progress.skip(path, reason or "it could not be listed")
                continue
            if existing:
                self._require_replaceable(full, entry, existing)
            wanted[path] = entry
            self._existing[path] = existing
        return wanted

    def _require_replaceable(self, full: str, entry: GuestEntry, existing: FileStat) -> None:
        if entry.kind == "folder" and existing.is_folder:
            return
        if entry.kind == "folder" or not (existing.is_file or existing.is_symlink):
            message = f"{printable_path(full)} is there already, and is not a {entry.kind}."
            raise SandboxError("file_exists", message, "Move it away, or choose another target.")
        if not self._backup:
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
            with translate_host_errors(_join(self.target, path)):
                self._directory.make_folder(_join(self._relative_target, path))
                self._directory.set_folder_metadata(
                    _join(self._relative_target, path), entry.mode & _MODE_MASK, entry.modified
                )

    async def _fetch(self, path: str) -> None:
        relative_path = _join(self._relative_target, path)
        buffer = bytearray()
        file: AtomicFile | None = None

        def store(is_last: bool) -> None:
            nonlocal file
            with translate_host_errors(_join(self.target, path)):
                file = file or self._directory.atomic_file(relative_path, entry.mode & _MODE_MASK, entry.modified)
                file.write(buffer)
                buffer.clear()
                if is_last:
                    if self._backup:
                        with self._backup_lock:
                            self._backup.save(self._directory, relative_path, self._existing[path])
                    file.commit(self._existing[path])
                    file.close()
                    file = None

        try:
            async with self._files.read(_join(self._source, path)) as (entry, pieces):
                self._require_room(entry.size)  # the file may have grown since it was listed
                self._room -= entry.size
                async for piece in pieces:
                    buffer += piece
                    if len(buffer) >= _CHUNK_SIZE:
                        await to_thread_uncancellable(store, False)
                    await self._progress.advance(len(piece))
            await to_thread_uncancellable(store, True)
            self._progress.files += 1
        finally:
            if file:
                await to_thread_uncancellable(file.close)


def _join(top: str, path: str) -> str:
    return posixpath.join(top, path) if path else top
