"""Keep a folder in the guest up to date with a folder on the host, in one direction.

A file event only triggers an update. Each update compares the whole folder with what was sent, so no event can be
missed or misread. Only files that were sent are ever removed from the guest.
"""

import asyncio
import contextlib
import logging
import os
import posixpath
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ...aio import TaskSet, for_each_concurrently, to_thread_uncancellable, wait_at_most
from ...api import files as f
from ...errors import SandboxError
from ...hostfs.diff import ChangeKind, diff
from ...hostfs.safe_dir import TEMPORARY_NAME, FileStat, SafeDir
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles, escape_path, printable_path
from ..sandbox.feature import Feature
from ..sandbox.sandbox import Sandbox
from .host_access import AllowedPaths, translate_host_errors
from .transfer import TransferProgress, list_uploadable, require_room, upload_entry

_SKIPPED = frozenset({".git", "node_modules", "__pycache__", ".venv", ".DS_Store"})

_MAX_QUIET_SECONDS = 30
"""The time between updates when no event is reported, as on a network disk."""
_CLOCK_TICK = 0.02
_MAX_PROBLEMS = 10
_MAX_WATCHED = 2000
_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


class FolderWatcher:
    """Watches a list of folders from a thread.

    Each folder is named, because a recursive watch would follow symlinks and enter the folders that are skipped.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called on this loop after a change, when a watch begins, and each second if watching fails."""
        self._loop = asyncio.get_running_loop()
        self._on_change = on_change
        self._folders: Sequence[str] = ()
        self._stop = threading.Event()

    def watch(self, folders: Sequence[str]) -> None:
        """Watch these folders instead of the earlier ones."""
        if folders != self._folders:
            self.close()
            self._folders = folders
            self._stop = threading.Event()
            threading.Thread(target=self._run, args=(folders, self._stop), name="sync").start()

    def close(self) -> None:
        self._stop.set()

    def _run(self, folders: Sequence[str], stop: threading.Event) -> None:
        import watchfiles  # imported late, because it would slow every gateway's start

        while not stop.is_set():
            # Watching fails on a missing folder, on a name that is not UTF-8, and when the user has no watches left.
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                batches = watchfiles.watch(
                    *folders[:_MAX_WATCHED],
                    watch_filter=None,
                    recursive=False,
                    debounce=300,
                    stop_event=stop,
                    rust_timeout=int(_POLL_SECONDS * 1000),
                    yield_on_timeout=True,
                )
                for count, changes in enumerate(batches):
                    if changes or not count or len(folders) > _MAX_WATCHED:
                        self._notify()
            self._notify()
            if not stop.wait(_POLL_SECONDS):
                self._notify()

    def _notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_change)


class _Scan(NamedTuple):
    listing: dict[str, FileStat]
    unreadable: tuple[str, ...]
    """The folders that could not be listed, each with a slash at its end."""
    folders: list[str]
    """The full paths of the folders to watch, the shortest first."""


class FolderMirror:
    """Copies the changes in one host folder to the guest, in this box and in every later one."""

    def __init__(self, sandbox: Sandbox, allowed: AllowedPaths, target: str, by: str) -> None:
        """The host folder is `allowed.top`. `target` is a full path in the guest, and `by` is who asked for it."""
        self.target = target
        self.by = by
        self._sandbox = sandbox
        self._allowed = allowed
        self._sent: dict[str, FileStat] = {}
        """The host's listing, as far as the guest has received it."""
        self._connection: AgentConnection | None = None
        self._updated = time.time()
        self._problems: list[str] = []
        self._has_event = asyncio.Event()
        self._watcher = FolderWatcher(self._has_event.set)
        self._tasks = TaskSet()
        self._is_stopped = False

    def describe(self) -> f.SyncStatus:
        return f.SyncStatus(
            source=escape_path(self._allowed.top),
            target=escape_path(self.target),
            by=self.by,
            files=sum(not entry.is_folder for entry in self._sent.values()),
            updated=self._updated,
            problems=self._problems,
        )

    async def start(self, progress: TransferProgress) -> None:
        """Make the first copy, and then follow the changes in the background."""
        await self._update_once(progress)
        if not self._is_stopped:
            self._tasks.spawn(self._follow())

    async def stop(self) -> None:
        self._is_stopped = True
        self._watcher.close()
        await self._tasks.close()

    async def _follow(self) -> None:
        while True:
            for _ in range(_MAX_QUIET_SECONDS):
                await wait_at_most(1, self._has_event.wait())
                if self._has_event.is_set() or self._has_new_box():
                    break
            self._has_event.clear()
            began = time.monotonic()
            try:
                await self._update_once(TransferProgress())
            except SandboxError as error:
                log.debug("The mirror at %r could not be updated: %r", self.target, error)
                self._problems = [f"{error.message} {error.hint}"]
            await asyncio.sleep(min(time.monotonic() - began, 1))  # a busy folder gets half the time at most

    def _has_new_box(self) -> bool:
        box = self._sandbox.running_box
        return box is not None and box.connection is not self._connection

    async def _update_once(self, progress: TransferProgress) -> None:
        problems: list[str] = []

        def skip(path: str, reason: str) -> None:
            if len(problems) < _MAX_PROBLEMS:
                problems.append(f"{printable_path(path)} was left out: {reason}.")

        top = self._allowed.top
        with translate_host_errors(top), await to_thread_uncancellable(SafeDir, top) as directory:
            scan = await to_thread_uncancellable(self._list, directory, skip)
            if not self._is_stopped:
                self._watcher.watch(scan.folders)
            changes = await to_thread_uncancellable(self._changes, scan)
            if changes or self._has_new_box():
                await asyncio.sleep(_CLOCK_TICK)  # so that any later write changes the file's stat
                files = (await self._sandbox.ensure_running()).files
                with self._sandbox.activity.in_use():
                    await self._forget_lost_files(files)
                    await self._send_changes(files, directory, scan, progress, problems)
        self._problems = problems[:_MAX_PROBLEMS]

    def _list(self, directory: SafeDir, skip: Callable[[str, str], None]) -> _Scan:
        """List the host's folder. This blocks."""
        listed, unreadable = list_uploadable(directory, self._allowed, _is_ignored, skip)
        listing = {path: FileStat(entry.mode, 0, 0, 0) if entry.is_folder else entry for path, entry in listed.items()}
        folders = [os.path.join(directory.path, path) for path, entry in listing.items() if entry.is_folder]
        folders.sort(key=lambda path: (len(path), path))
        return _Scan(listing, tuple(unreadable), [directory.path, *folders])

    def _changes(self, scan: _Scan) -> dict[str, ChangeKind]:
        """Compare a scan with what was sent. A file in a folder that could not be listed does not count as deleted."""
        changes = diff(self._sent, scan.listing)
        return {
            path: kind for path, kind in changes.items() if not (kind == "deleted" and path.startswith(scan.unreadable))
        }

    async def _forget_lost_files(self, files: GuestFiles) -> None:
        """In a new box, forget the sent files that it lacks, so that they are sent again."""
        if files.connection is not self._connection:
            await files.mkdir(self.target)
            if self._sent:
                in_guest, _ = await files.walk(self.target, skip=_SKIPPED)
                self._sent = {path: entry for path, entry in self._sent.items() if path in in_guest}
            self._connection = files.connection

    async def _send_changes(
        self, files: GuestFiles, directory: SafeDir, scan: _Scan, progress: TransferProgress, problems: list[str]
    ) -> None:
        """Make the guest's folder match the scan. A file that fails goes into `problems`, and is retried later."""

        async def attempt(path: str, work: Awaitable[None]) -> bool:
            try:
                with translate_host_errors(os.path.join(directory.path, path)):
                    await work
            except SandboxError as error:
                if not files.connection.alive:
                    raise
                problems.append(f"{error.message} {error.hint}")
                return False
            return True

        async def remove(path: str) -> None:
            try:
                await files.remove(posixpath.join(self.target, path), missing_ok=True)
            except SandboxError as error:
                if error.reason != "file_exists":  # a folder that holds the guest's own files stays
                    raise

        async def copy(path: str) -> None:
            target = posixpath.join(self.target, path)
            entry = scan.listing[path]
            work = (
                files.mkdir(target, entry.mode, exact=True)
                if entry.is_folder
                else upload_entry(files, directory, path, entry, target, progress)
            )
            if await attempt(path, work):
                self._sent[path] = entry

        changes = await to_thread_uncancellable(self._changes, scan)
        removed = 0
        for path, kind in reversed(changes.items()):  # a folder comes after its content
            has_new_type = kind == "modified" and scan.listing[path].is_folder != self._sent[path].is_folder
            if (kind == "deleted" or has_new_type) and await attempt(path, remove(path)):
                del self._sent[path]
                removed += 1
        changed = {path: scan.listing[path] for path, kind in changes.items() if kind != "deleted"}
        require_room(files, changed, progress)
        for path in (path for path, entry in changed.items() if entry.is_folder):
            await copy(path)
        await for_each_concurrently((path for path, entry in changed.items() if not entry.is_folder), copy)
        if progress.files or removed:
            self._updated = time.time()
            path = escape_path(self.target)
            self._sandbox.record(
                "file-written", by=self.by, path=path, size=progress.size, files=progress.files, removed=removed
            )


class FolderMirrors(Feature):
    """The mirrors of one sandbox, which the user knows as syncs."""

    def __init__(self) -> None:
        self.by_target: dict[str, FolderMirror] = {}

    async def before_destroy(self) -> None:
        await asyncio.gather(*(mirror.stop() for mirror in self.by_target.values()))


def _is_ignored(path: str) -> bool:
    name = posixpath.basename(path)
    return name in _SKIPPED or bool(TEMPORARY_NAME.fullmatch(name))
