"""Methods for files. A path in the sandbox is relative to its workspace."""

import asyncio
import base64
import io
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Mapping
from typing import IO

from ..api import files as f
from ..api.files import default_download_target
from ..api.messages import Event
from ..client import OnEvent
from ..errors import SandboxError
from ..wire.filenames import escape_filename
from .base import AsyncBase, Base, blocking, run_blocking

Path = str | bytes | os.PathLike[str]
"""Text is as `ls` spells it. Bytes and path objects are taken as they are."""
Data = bytes | bytearray | memoryview | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
OnProgress = Callable[[int, int], object]
"""Given the bytes that are done, and their total."""

_PIECE = 1 << 20


class AsyncFiles(AsyncBase):
    async def ls(self, path: Path = ".", *, depth: int = 1, limit: int = 1000, passive: bool = False) -> f.Listing:
        """List a folder, to that many levels. To loop over the result is to loop over its entries."""
        return await self._call(f.LS, path=_spelled(path), depth=depth, limit=limit, passive=passive)

    async def read(self, path: Path, *, offset: int = 0, limit: int | None = None) -> str:
        """UTF-8 text, up to 8 MiB of it. `offset` lines are skipped, and at most `limit` returned."""
        return (await self._call(f.READ, path=_spelled(path), offset=offset, limit=limit)).content

    async def write(self, path: Path, content: str | bytes) -> f.FileInfo:
        """Replace a file whole, or make it and its folders."""
        return await self.write_bytes(path, _encoded(content))

    async def write_many(self, files: Mapping[str, str | bytes]) -> list[f.FileInfo]:
        """Write all of these or none. The request may have 8 MiB."""
        if all(isinstance(content, str) for content in files.values()):
            return (await self._call(f.WRITE, files={_spelled(path): text for path, text in files.items()})).files
        encoded = {_spelled(path): _in_base64(content) for path, content in files.items()}
        return (await self._call(f.WRITE, files=encoded, encoding="base64")).files

    async def read_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> bytes:
        """A whole file, in memory."""
        whole = io.BytesIO()
        async for piece in self.iter_bytes(path, on_progress=on_progress):
            whole.write(piece)
        return whole.getvalue()

    async def iter_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> AsyncGenerator[bytes, None]:
        """A file of any size, piece by piece."""
        events: asyncio.Queue[Event | None] = asyncio.Queue(4)

        async def fetch() -> None:
            try:
                await self._call(f.READ_BYTES, events.put, path=_spelled(path))
            finally:
                if not events.full():
                    events.put_nowait(None)

        fetching, held, done, total = asyncio.create_task(fetch()), bytearray(), 0, 0
        try:
            while not (fetching.done() and events.empty()) and (event := await events.get()):
                done, total = done + len(event.stdout or b""), event.total or total
                if on_progress and not event.progress:
                    on_progress(done, total)
                held += event.stdout or b""
                if held and (len(held) >= _PIECE or done == total):  # for `Sandbox`, each piece changes threads
                    yield bytes(held)
                    held.clear()
            await fetching
        finally:
            fetching.cancel()
            await asyncio.gather(fetching, return_exceptions=True)

    async def write_bytes(
        self, path: Path, data: Data, *, on_progress: Callable[[int], object] | None = None
    ) -> f.FileInfo:
        """From bytes, an open file or pieces, of any size. If they fail, nothing is written. Progress is in bytes."""

        async def feed() -> AsyncIterator[bytes]:
            done = 0
            async for piece in _pieces(data):
                if not isinstance(piece, bytes | bytearray | memoryview):
                    raise _not_bytes(piece)
                yield (piece := bytes(piece))
                if on_progress:
                    on_progress(done := done + len(piece))

        return await self._call(f.WRITE_BYTES, None, feed(), path=_spelled(path))

    async def mkdir(self, path: Path) -> None:
        """Make a folder and those that lead to it, unless it is there."""
        await self._call(f.MKDIR, path=_spelled(path))

    async def mv(self, source: Path, target: Path, *, overwrite: bool = False) -> str:
        """Rename it, or move it into a folder. Returns its new path."""
        return (await self._call(f.MV, source=_spelled(source), target=_spelled(target), overwrite=overwrite)).path

    async def rm(self, path: Path, *, recursive: bool = False, missing_ok: bool = False) -> None:
        """Remove a file, a link or a folder."""
        await self._call(f.RM, path=_spelled(path), recursive=recursive, missing_ok=missing_ok)

    async def upload(
        self, source: Path, target: Path | None = None, *, on_progress: OnProgress | None = None
    ) -> f.Transfer:
        """Copy a file or a folder of yours in: by default, to its own name in the workspace."""
        return await self._call(f.UPLOAD, _bar(on_progress), source=_spelled(source), target=_spelled(target))

    async def download(
        self,
        source: Path,
        target: Path | None = None,
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
    ) -> f.Transfer:
        """Copy a file or a folder out: by default, to its own name in the current folder."""
        name = _spelled(source)
        place = default_download_target(str(name)) if target is None else _spelled(target)
        return await self._call(f.DOWNLOAD, _bar(on_progress), source=name, target=place, overwrite=overwrite)

    async def sync_start(
        self, source: Path, target: Path | None = None, *, on_progress: OnProgress | None = None
    ) -> f.SyncStatus:
        """Copy a folder of yours in, and from then on each change to it. Returns after the first copy."""
        return await self._call(f.SYNC_START, _bar(on_progress), source=_spelled(source), target=_spelled(target))

    async def sync_stop(self, target: Path | None = None) -> list[f.SyncStatus]:
        """Stop the sync to that folder of the sandbox, or all of them. The copies stay."""
        return (await self._call(f.SYNC_STOP, target=_spelled(target))).syncs

    async def sync_list(self) -> list[f.SyncStatus]:
        """The folders that are followed."""
        return (await self._call(f.SYNC_LIST)).syncs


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

    def iter_bytes(self, path: Path, *, on_progress: OnProgress | None = None) -> Generator[bytes, None, None]:
        """A file of any size, piece by piece."""

        async def following() -> bytes:
            return await anext(pieces, b"")

        pieces: AsyncGenerator[bytes, None] = self._inner.iter_bytes(path, on_progress=on_progress)
        # If this is dropped early, its loop closes `pieces`. To wait for that could hang at the interpreter's exit.
        while piece := run_blocking(following()):
            yield piece


def _spelled(path: Path | None) -> str | None:
    return escape_filename(os.fsencode(path)) if isinstance(path, bytes | os.PathLike) else path


def _encoded(content: str | bytes) -> bytes:
    try:
        return content.encode() if isinstance(content, str) else content
    except UnicodeEncodeError as error:
        raise f.WRITE.refusal(error) from None


def _in_base64(content: str | bytes) -> str:
    try:
        return base64.b64encode(_encoded(content)).decode()
    except TypeError:
        raise _not_bytes(content) from None


def _bar(on_progress: OnProgress | None) -> OnEvent:
    def on_event(event: Event) -> None:
        if on_progress and event.total is not None:
            on_progress(event.done or 0, event.total)

    return on_event


async def _pieces(data: Data) -> AsyncIterator[object]:
    """A file or an iterator may block, and so is read on a thread."""
    if isinstance(data, bytes | bytearray | memoryview):
        whole = memoryview(data).cast("B")
        for at in range(0, len(whole), _PIECE):
            yield whole[at : at + _PIECE]
    elif isinstance(data, AsyncIterable):
        async for item in data:
            yield item
    elif hasattr(data, "read"):
        while piece := await asyncio.to_thread(data.read, _PIECE):
            yield piece
    elif isinstance(data, Iterable):
        rest, end = iter(data), object()
        while (given := await asyncio.to_thread(next, rest, end)) is not end:
            yield given
    else:
        raise _not_bytes(data)


def _not_bytes(value: object) -> SandboxError:
    message = f"A file's content must be bytes, not {type(value).__name__}."
    return SandboxError("bad_request", message, "Encode it, or open the file in binary mode.")
