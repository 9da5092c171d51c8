"""Saving and filling a layer that is on the engine's disk. Its files go through the guest's agent."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable

from ...aio import to_thread_uncancellable
from ...errors import SandboxError
from ...policy.folders import LAYER
from ...store.snapshots import manifest as manifests
from ...store.snapshots.blobs import BlobBatch, Blobs
from ...store.snapshots.folders import stat_object
from ...store.snapshots.manifest import Manifest
from ..files.transfer import for_each_concurrently
from .guest_files import FileToWrite, GuestFiles

_GROUP = 100
_PIECE = 1 << 20


async def capture(files: GuestFiles, batch: BlobBatch, earlier: Manifest, skip: Callable[[str], bool]) -> Manifest:
    """A file with the size, mode and time that it had `earlier` is taken to be the same."""
    listed, is_cut = await files.walk(LAYER, limit=manifests.MAX_ENTRIES)
    found: Manifest = {}
    for path, there in listed.items():
        if there.unreadable:
            raise SandboxError(
                "permission_denied", f"A folder in {LAYER} cannot be read.", "Run `chmod -R u+rX` there."
            )
        if there.kind != "other" and not skip(path):
            found[path] = manifests.entry(there.kind, there.mode, there.size, there.modified, there.target or "")
    if is_cut or not all(map(manifests.fits, found)) or manifests.size_of(found) > manifests.MAX_SIZE:
        raise manifests.too_large(LAYER)
    found |= {
        path: entry
        for path, entry in earlier.items()
        if path in found and entry.kind == "file" and found[path][:4] == entry[:4]
    }
    left, turn = batch.room.left, asyncio.Lock()

    async def fetch(path: str) -> None:
        nonlocal left
        with tempfile.SpooledTemporaryFile(_PIECE, dir=str(batch.folder)) as spool:
            try:
                async with files.read(f"{LAYER}/{path}") as (there, pieces):
                    if there.size > left:
                        raise batch.room.refusal
                    left -= there.size
                    async for piece in pieces:
                        await to_thread_uncancellable(spool.write, piece) if there.size > _PIECE else spool.write(piece)
            except SandboxError as error:
                if error.reason != "no_such_file":
                    raise
                del found[path]
                return
            spool.seek(0)
            async with turn:
                found[path] = await to_thread_uncancellable(
                    batch.add, spool.read, found[path]._replace(size=there.size)
                )

    await for_each_concurrently(
        [path for path, entry in found.items() if entry.kind == "file" and not entry.content], fetch
    )
    try:
        return await asyncio.to_thread(manifests.decode, manifests.encode(dict(sorted(found.items()))))
    except ValueError as error:
        raise SandboxError("guest_error", f"The sandbox's files cannot be saved: {error}.", "Remove that.") from None


async def fill(files: GuestFiles, blobs: Blobs, manifest: Manifest) -> None:
    """An empty one. Links come last, so that nothing is written through one."""

    async def content(entry: manifests.ManifestEntry) -> AsyncIterator[bytes]:
        stat_object(blobs, entry)
        with open(blobs.object(entry.content), "rb") as file:
            while piece := await to_thread_uncancellable(file.read, _PIECE) if entry.size > _PIECE else file.read():
                yield piece

    async def send(group: list[tuple[str, manifests.ManifestEntry]]) -> None:
        await files.write(*(FileToWrite(f"{LAYER}/{path}", content(e), e.mode, e.modified, True) for path, e in group))

    def all_of(kind: str) -> list[tuple[str, manifests.ManifestEntry]]:
        return [(path, entry) for path, entry in manifest.items() if entry.kind == kind]

    regular = all_of("file")
    for at in range(0, len(regular), _GROUP):
        await send(regular[at : at + _GROUP])
    await for_each_concurrently(all_of("folder"), lambda item: files.mkdir(f"{LAYER}/{item[0]}", item[1].mode))
    await for_each_concurrently(all_of("link"), lambda item: files.symlink(f"{LAYER}/{item[0]}", item[1].content))
