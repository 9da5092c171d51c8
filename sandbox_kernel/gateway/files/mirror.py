"""Keeping a guest's folder up to date with one of the host's.

A change only prompts a look. Each look compares the whole folder with what was sent, so no event can be missed or
misread. Only what was sent is ever removed.
"""

import asyncio
import contextlib
import os
import posixpath
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from ...aio import TaskSet, to_thread_uncancellable
from ...api import files as f
from ...errors import SandboxError
from ...hostfs.safe_dir import TEMPORARY_NAME, FileStat, SafeDir
from ..box.connection import AgentConnection
from ..box.guest_files import GuestFiles, escape_path, printable_path
from ..sandbox.feature import Feature
from ..sandbox.sandbox import Sandbox
from .host_access import AllowedPaths, translate_host_errors
from .transfer import TransferProgress, for_each_concurrently, list_uploadable, require_room, upload_entry

_MAX_WATCHED = 2000
_POLL = 1.0


class FolderWatcher:
    """It is given each folder by name. Left to recurse, watchfiles would follow links and enter what is skipped."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called on this loop: also once a watch has begun, and every second where there is none."""
        self._loop, self._on_change = asyncio.get_running_loop(), on_change
        self._folders: Sequence[str] = ()
        self._stop = threading.Event()

    def watch(self, folders: Sequence[str]) -> None:
        if folders != self._folders:
            self.close()
            self._folders, self._stop = folders, threading.Event()
            threading.Thread(target=self._run, args=(folders, self._stop), name="sync").start()

    def close(self) -> None:
        self._stop.set()

    def _run(self, folders: Sequence[str], stop: threading.Event) -> None:
        import watchfiles  # it would slow every gateway's start

        while not stop.is_set():
            # It fails on a folder that has gone, on a name that is not UTF-8, and when the user has no watches left.
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                batches = watchfiles.watch(
                    *folders[:_MAX_WATCHED],
                    watch_filter=None,
                    recursive=False,
                    debounce=300,
                    stop_event=stop,
                    rust_timeout=int(_POLL * 1000),
                    yield_on_timeout=True,
                )
                for count, changes in enumerate(batches):
                    if changes or not count or len(folders) > _MAX_WATCHED:
                        self._tell()
            self._tell()
            if not stop.wait(_POLL):
                self._tell()

    def _tell(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_change)


SKIPPED = frozenset({".git", "node_modules", "__pycache__", ".venv", ".DS_Store"})

_UNPROMPTED = 30
"""Seconds between looks when nothing is reported, as on a network disk."""
_CLOCK_TICK = 0.02
_MAX_PROBLEMS = 10


class FolderMirror:
    def __init__(self, sandbox: Sandbox, bounds: AllowedPaths, target: str, by: str) -> None:
        """`target` is a full path in the guest."""
        self.target, self.by = target, by
        self._sandbox, self._bounds = sandbox, bounds
        self._sent: dict[str, FileStat] = {}
        self._connection: AgentConnection | None = None
        self._updated = time.time()
        self._problems: list[str] = []
        self._prompted = asyncio.Event()
        self._watcher = FolderWatcher(self._prompted.set)
        self._tasks = TaskSet()
        self._is_stopped = False

    def describe(self) -> f.SyncStatus:
        return f.SyncStatus(
            source=escape_path(self._bounds.top),
            target=escape_path(self.target),
            by=self.by,
            files=sum(not stamp.is_folder for stamp in self._sent.values()),
            updated=self._updated,
            problems=self._problems,
        )

    async def start(self, tally: TransferProgress) -> None:
        """Returns after the first copy."""
        await self._look(tally)
        if not self._is_stopped:
            self._tasks.spawn(self._follow())

    async def stop(self) -> None:
        self._is_stopped = True
        self._watcher.close()
        await self._tasks.cancel()

    async def _follow(self) -> None:
        while True:
            for _ in range(_UNPROMPTED):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._prompted.wait()
                if self._prompted.is_set() or self._has_new_box():
                    break
            self._prompted.clear()
            began = time.monotonic()
            try:
                await self._look(TransferProgress())
            except SandboxError as error:
                self._problems = [f"{error.message} {error.hint}"]
            await asyncio.sleep(min(time.monotonic() - began, 1))  # a busy folder gets half the time at most

    def _has_new_box(self) -> bool:
        box = self._sandbox.running_box
        return box is not None and box.connection is not self._connection

    async def _look(self, tally: TransferProgress) -> None:
        problems: list[str] = []

        def note(path: str, why: str) -> None:
            problems.extend([f"{printable_path(path)} was left out: {why}."] * (len(problems) < _MAX_PROBLEMS))

        with translate_host_errors(self._bounds.top), await to_thread_uncancellable(SafeDir, self._bounds.top) as tree:
            found, gone, folders = await to_thread_uncancellable(self._survey, tree, note)
            if not self._is_stopped:
                self._watcher.watch(folders)
            if gone or self._has_new_box() or not found.items() <= self._sent.items():
                await asyncio.sleep(_CLOCK_TICK)  # any write after this shows in the file's stamp
                files = (await self._sandbox.ensure_running()).files
                with self._sandbox.activity.in_use():
                    await self._prepare(files)
                    await self._update(files, tree, found, gone, tally, problems)
        self._problems = problems[:_MAX_PROBLEMS]

    def _survey(
        self, tree: SafeDir, note: Callable[[str, str], None]
    ) -> tuple[dict[str, FileStat], list[str], list[str]]:
        """What is there; what was sent and has gone, deepest first; and the folders to watch."""
        found, unreadable = list_uploadable(tree, self._bounds, _is_ignored, note)
        found = {path: FileStat(stamp.mode, 0, 0, 0) if stamp.is_folder else stamp for path, stamp in found.items()}
        gone = [
            path
            for path, stamp in self._sent.items()
            if (path not in found or found[path].is_folder != stamp.is_folder)
            and not path.startswith(tuple(unreadable))
        ]
        folders = (os.path.join(tree.path, path) for path, stamp in found.items() if stamp.is_folder)
        return found, sorted(gone, reverse=True), [tree.path, *sorted(folders, key=lambda path: (len(path), path))]

    async def _prepare(self, files: GuestFiles) -> None:
        """A new box may lack what the last was sent."""
        if files.connection is not self._connection:
            await files.mkdir(self.target)
            there, _ = await files.walk(self.target, skip=SKIPPED) if self._sent else ({}, False)
            self._sent = {path: stamp for path, stamp in self._sent.items() if path in there}
            self._connection = files.connection

    async def _update(
        self,
        files: GuestFiles,
        tree: SafeDir,
        found: dict[str, FileStat],
        gone: Iterable[str],
        tally: TransferProgress,
        problems: list[str],
    ) -> None:
        async def attempt(path: str, work: Awaitable[None]) -> bool:
            try:
                with translate_host_errors(os.path.join(tree.path, path)):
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
            target, stamp = posixpath.join(self.target, path), found[path]
            work = (
                files.mkdir(target, stamp.mode, exact=True)
                if stamp.is_folder
                else upload_entry(files, tree, path, stamp, target, tally)
            )
            if await attempt(path, work):
                self._sent[path] = stamp

        removed = 0
        for path in gone:
            if await attempt(path, remove(path)):
                self._sent.pop(path, None)
                removed += 1
        changed = {path: stamp for path, stamp in found.items() if self._sent.get(path) != stamp}
        require_room(files, changed, tally)
        for path in (path for path, stamp in changed.items() if stamp.is_folder):
            await copy(path)
        await for_each_concurrently((path for path, stamp in changed.items() if not stamp.is_folder), copy)
        if tally.files or removed:
            self._updated = time.time()
            details = {"path": escape_path(self.target), "size": tally.size, "files": tally.files, "removed": removed}
            self._sandbox.record("file-written", by=self.by, **details)


class FolderMirrors(Feature):
    """The host folders that one sandbox follows."""

    def __init__(self) -> None:
        self.by_target: dict[str, FolderMirror] = {}

    async def before_destroy(self) -> None:
        await asyncio.gather(*(mirror.stop() for mirror in self.by_target.values()))


def _is_ignored(path: str) -> bool:
    name = posixpath.basename(path)
    return name in SKIPPED or bool(TEMPORARY_NAME.fullmatch(name))
