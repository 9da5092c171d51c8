"""SDK methods for files, transfers, review and mounts. A path in the sandbox is relative to its workspace."""

import asyncio
import base64
import io
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Mapping
from typing import IO, Literal

from ..api import files as f
from ..api.files import default_download_target
from ..api.lifecycle import STATUS
from ..api.messages import Event, MountInfo
from ..client import OnEvent
from ..errors import SandboxError
from ..wire.filenames import escape_filename
from .base import AsyncBase, Base, blocking, run_blocking

Path = str | bytes | os.PathLike[str]
"""A string is a name as `ls` escapes it. Bytes and path objects are taken literally."""
Data = bytes | bytearray | memoryview | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
OnProgress = Callable[[int, int], object]
"""A callback that gets the number of bytes done, and the total."""

_PIECE_BYTES = 1 << 20


class AsyncFiles(AsyncBase):
    async def ls(self, path: Path = ".", *, depth: int = 1, limit: int = 1000, passive: bool = False) -> f.Listing:
        """List a folder in the sandbox. Loop over the result to get its entries.

        - `path`: a folder or a file, relative to the workspace.
        - `depth`: how many levels of folders to list. Symlinks to folders are not entered.
        - `limit`: the most entries to return. Those nearest the top are kept, and `truncated` says if there were more.
        - `passive`: do not count as use of the sandbox, and do not start it if it has stopped.

        Raises `no_such_file` if the path does not exist.
        """
        return await self._call(f.LS, path=_escaped(path), depth=depth, limit=limit, passive=passive)

    async def read(self, path: Path, *, offset: int = 0, limit: int | None = None) -> str:
        """Return the text of a UTF-8 file, up to 8 MiB.

        - `path`: relative to the workspace.
        - `offset`: how many lines to skip.
        - `limit`: the most lines to return.

        Raises `no_such_file`, `not_a_file`, `not_text` or `too_large`. Use `read_bytes` for other files.
        """
        return (await self._call(f.READ, path=_escaped(path), offset=offset, limit=limit)).content

    async def write(self, path: Path, content: str | bytes) -> f.FileInfo:
        """Create or replace a file, and return its path and size.

        Missing folders are created. Text is written as UTF-8. The file is written completely or not at all. Raises
        `read_only`, `protected`, `permission_denied` or `no_space` if it cannot be written.
        """
        return await self.write_bytes(path, _encoded(content))

    async def write_many(self, files: Mapping[str, str | bytes]) -> list[f.FileInfo]:
        """Write several files, either all or none, and return their paths and sizes.

        `files` maps each path to its content. Raises `too_large` if the request is over 8 MiB, and otherwise as `write`
        does.
        """
        if all(isinstance(content, str) for content in files.values()):
            return (await self._call(f.WRITE, files={_escaped(path): text for path, text in files.items()})).files
        encoded = {_escaped(path): _to_base64(content) for path, content in files.items()}
        return (await self._call(f.WRITE, files=encoded, encoding="base64")).files

    async def read_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> bytes:
        """Return a whole file as bytes.

        `on_progress` is called with the number of bytes read and the total. Raises `no_such_file` or `not_a_file`. Use
        `iter_bytes` for a file that should not be held in memory.
        """
        whole = io.BytesIO()
        async for piece in self.iter_bytes(path, on_progress=on_progress):
            whole.write(piece)
        return whole.getvalue()

    async def iter_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> AsyncGenerator[bytes, None]:
        """Yield a file of any size in pieces. The arguments and errors are those of `read_bytes`."""
        events: asyncio.Queue[Event | None] = asyncio.Queue(4)

        async def fetch() -> None:
            try:
                await self._call(f.READ_BYTES, events.put, path=_escaped(path))
            finally:
                if not events.full():
                    events.put_nowait(None)

        fetching = asyncio.create_task(fetch())
        buffer = bytearray()
        done = 0
        total = 0
        try:
            while not (fetching.done() and events.empty()) and (event := await events.get()):
                data = event.stdout or b""
                done += len(data)
                total = event.total or total
                if on_progress and not event.progress:
                    on_progress(done, total)
                buffer += data
                # Pieces are large, because for a blocking Sandbox each one passes between threads.
                if buffer and (len(buffer) >= _PIECE_BYTES or done == total):
                    yield bytes(buffer)
                    buffer.clear()
            await fetching
        finally:
            fetching.cancel()
            await asyncio.gather(fetching, return_exceptions=True)

    async def write_bytes(
        self, path: Path, data: Data, *, on_progress: Callable[[int], object] | None = None
    ) -> f.FileInfo:
        """Write a file of any size, and return its path and size.

        - `path`: relative to the workspace.
        - `data`: bytes, a file that is open in binary mode, or an iterable (plain or async) of bytes. If reading it
          fails, nothing is written.
        - `on_progress`: called with the number of bytes sent so far.

        Raises `bad_request` if `data` gives anything but bytes, and otherwise as `write` does.
        """

        async def feed() -> AsyncIterator[bytes]:
            done = 0
            async for piece in _pieces(data):
                if not isinstance(piece, bytes | bytearray | memoryview):
                    raise _not_bytes(piece)
                chunk = bytes(piece)
                yield chunk
                done += len(chunk)
                if on_progress:
                    on_progress(done)

        return await self._call(f.WRITE_BYTES, None, feed(), path=_escaped(path))

    async def mkdir(self, path: Path) -> None:
        """Create a folder and any missing parents. Do nothing if the folder exists."""
        await self._call(f.MKDIR, path=_escaped(path))

    async def mv(self, source: Path, target: Path, *, overwrite: bool = False) -> str:
        """Move or rename a file or a folder, and return its new path.

        - `source`: what to move.
        - `target`: the new path, or an existing folder to move it into.
        - `overwrite`: replace a file that is there.

        Raises `no_such_file`, or `file_exists` if the target exists and `overwrite` is false.
        """
        return (await self._call(f.MV, source=_escaped(source), target=_escaped(target), overwrite=overwrite)).path

    async def rm(self, path: Path, *, recursive: bool = False, missing_ok: bool = False) -> None:
        """Remove a file, a symlink or a folder.

        - `path`: what to remove.
        - `recursive`: remove a folder with everything in it.
        - `missing_ok`: do nothing if the path does not exist, instead of raising `no_such_file`.
        """
        await self._call(f.RM, path=_escaped(path), recursive=recursive, missing_ok=missing_ok)

    async def upload(
        self, source: Path, target: Path | None = None, *, on_progress: OnProgress | None = None
    ) -> f.Transfer:
        """Copy a file or a folder from this machine into the sandbox.

        - `source`: a path on this machine.
        - `target`: its path in the sandbox. The default is the same name, in the workspace. For a file, it may be a
          folder to put it in.
        - `on_progress`: called with the number of bytes copied and the total.

        Returns how much was copied, and what was `skipped`.
        """
        return await self._call(
            f.UPLOAD, _progress_handler(on_progress), source=_escaped(source), target=_escaped(target)
        )

    async def download(
        self,
        source: Path,
        target: Path | None = None,
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
    ) -> f.Transfer:
        """Copy a file or a folder from the sandbox to this machine.

        - `source`: a path in the sandbox.
        - `target`: its path on this machine. The default is the same name, in the current folder. For a file, it may be
          a folder to put it in.
        - `overwrite`: replace existing files. The old ones are kept for 30 days.
        - `on_progress`: called with the number of bytes copied and the total.

        Returns how much was copied, what was `skipped`, and where replaced files were `saved`.
        """
        name = _escaped(source)
        place = default_download_target(str(name)) if target is None else _escaped(target)
        return await self._call(
            f.DOWNLOAD, _progress_handler(on_progress), source=name, target=place, overwrite=overwrite
        )

    async def sync_start(
        self, source: Path, target: Path | None = None, *, on_progress: OnProgress | None = None
    ) -> f.SyncStatus:
        """Mirror a folder of this machine into the sandbox: copy it, and then copy each change to it.

        - `source`: a folder on this machine.
        - `target`: the folder in the sandbox. The default is the same name, in the workspace.
        - `on_progress`: as for `upload`, during the first copy.

        Returns the mirror's status once the first copy is complete. Nothing is copied back.
        """
        return await self._call(
            f.SYNC_START, _progress_handler(on_progress), source=_escaped(source), target=_escaped(target)
        )

    async def sync_stop(self, target: Path | None = None) -> list[f.SyncStatus]:
        """Stop the mirror into the sandbox's folder `target`, or all mirrors. The copied files stay.

        Returns the mirrors that were stopped. Raises `no_such_sync` if `target` is not a mirror.
        """
        return (await self._call(f.SYNC_STOP, target=_escaped(target))).syncs

    async def sync_list(self) -> list[f.SyncStatus]:
        """Return the status of each mirror that `sync_start` started."""
        return (await self._call(f.SYNC_LIST)).syncs

    async def diff(self, *paths: str) -> f.Diff:
        """Return the changes that wait for review, with a `patch` and a `token`.

        `paths` limits the result to these files or folders, relative to the top of the workspace. Raises
        `not_in_review` if the workspace is not in review.
        """
        return await self._call(f.DIFF, paths=paths)

    async def apply(self, *paths: str, force: bool = False, as_shown: str | None = None) -> f.ReviewResult:
        """Write changes that wait for review to the real folder.

        - `paths`: only these files or folders. The default is all changes.
        - `force`: overwrite files that have also changed in the real folder.
        - `as_shown`: the `token` from a `diff` of the same paths. If the changes differ from that diff, nothing is
          applied and `changed` is raised.

        Returns the changes that were `done`, those that were `left`, and where replaced files were `saved`.
        """
        return await self._call(f.APPLY, paths=paths, force=force, as_shown=as_shown)

    async def discard(self, *paths: str, as_shown: str | None = None) -> f.ReviewResult:
        """Drop changes that wait for review, and return them as `done`.

        `paths` and `as_shown` are as for `apply`.
        """
        return await self._call(f.DISCARD, paths=paths, as_shown=as_shown)

    async def mount(
        self,
        source: str | None = None,
        *,
        target: str | None = None,
        mode: Literal["ro", "rw"] = "ro",
        remove: bool = False,
    ) -> list[MountInfo]:
        """Share a path of this machine with the sandboxes of this workspace, from their next start.

        - `source`: the path to share. Without it, nothing changes.
        - `target`: where the sandbox finds it. The default is the same path.
        - `mode`: `"ro"` for read-only, or `"rw"` to allow writes.
        - `remove`: stop sharing `source`.

        Returns the workspace's mounts. Raises `bad_mount` if the path cannot be shared.
        """
        fields = {"folder": (await self._call(STATUS)).workspace, "source": source, "target": target}
        return (await self._session.invoke(f.MOUNT, {**fields, "mode": mode, "remove": remove})).mounts


class Files(Base):
    ls = blocking(AsyncFiles.ls)
    read = blocking(AsyncFiles.read)
    write = blocking(AsyncFiles.write)
    write_many = blocking(AsyncFiles.write_many)
    read_bytes = blocking(AsyncFiles.read_bytes)
    write_bytes = blocking(AsyncFiles.write_bytes)
    mkdir = blocking(AsyncFiles.mkdir)
    mv = blocking(AsyncFiles.mv)
    rm = blocking(AsyncFiles.rm)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    sync_start = blocking(AsyncFiles.sync_start)
    sync_stop = blocking(AsyncFiles.sync_stop)
    sync_list = blocking(AsyncFiles.sync_list)
    diff = blocking(AsyncFiles.diff)
    apply = blocking(AsyncFiles.apply)
    discard = blocking(AsyncFiles.discard)
    mount = blocking(AsyncFiles.mount)

    def iter_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> Generator[bytes, None, None]:
        """Yield a file of any size in pieces. The arguments and errors are those of `read_bytes`."""

        async def next_piece() -> bytes:
            return await anext(pieces, b"")

        pieces: AsyncGenerator[bytes, None] = self._inner.iter_bytes(path, on_progress=on_progress)
        # If the caller stops early, the event loop closes `pieces`. Waiting for that here could hang at exit.
        while piece := run_blocking(next_piece()):
            yield piece


def _escaped(path: Path | None) -> str | None:
    return escape_filename(os.fsencode(path)) if isinstance(path, bytes | os.PathLike) else path


def _encoded(content: str | bytes) -> bytes:
    try:
        return content.encode() if isinstance(content, str) else content
    except UnicodeEncodeError as error:
        raise f.WRITE.refusal(error) from None


def _to_base64(content: str | bytes) -> str:
    try:
        return base64.b64encode(_encoded(content)).decode()
    except TypeError:
        raise _not_bytes(content) from None


def _progress_handler(on_progress: OnProgress | None) -> OnEvent:
    def on_event(event: Event) -> None:
        if on_progress and event.total is not None:
            on_progress(event.done or 0, event.total)

    return on_event


async def _pieces(data: Data) -> AsyncIterator[object]:
    """Yield `data` in pieces. Files and iterators may block, so they are read in a thread."""
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            yield view[start : start + _PIECE_BYTES]
    elif isinstance(data, AsyncIterable):
        async for item in data:
            yield item
    elif hasattr(data, "read"):
        while piece := await asyncio.to_thread(data.read, _PIECE_BYTES):
            yield piece
    elif isinstance(data, Iterable):
        iterator = iter(data)
        end = object()
        while (next_item := await asyncio.to_thread(next, iterator, end)) is not end:
            yield next_item
    else:
        raise _not_bytes(data)


def _not_bytes(value: object) -> SandboxError:
    message = f"A file's content must be bytes, not {type(value).__name__}."
    return SandboxError("bad_request", message, "Encode it, or open the file in binary mode.")
