"""Saving and filling a layer that is on the engine's disk. Its files pass through the guest agent."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable

from ...aio import for_each_concurrently, to_thread_uncancellable
from ...errors import SandboxError
from ...policy.folders import LAYER
from ...store.snapshots import manifest as manifests
from ...store.snapshots.blobs import BlobBatch, Blobs
from ...store.snapshots.folders import stat_object
from ...store.snapshots.manifest import Manifest
from .guest_files import FileToWrite, GuestFiles

_FILES_PER_WRITE = 100
_CHUNK_BYTES = 1 << 20


async def capture(files: GuestFiles, batch: BlobBatch, earlier: Manifest, skip: Callable[[str], bool]) -> Manifest:
    """Add the layer's files to `batch`, and return their manifest.

    A file with the same size, mode and time as in `earlier` is taken to be unchanged, and is not read.
    """
    listed, is_truncated = await files.walk(LAYER, limit=manifests.MAX_ENTRIES)
    found: Manifest = {}
    for path, remote in listed.items():
        if remote.unreadable:
            raise SandboxError(
                "permission_denied", f"A folder in {LAYER} cannot be read.", "Run `chmod -R u+rX` there."
            )
        if remote.kind != "other" and not skip(path):
            found[path] = manifests.entry(remote.kind, remote.mode, remote.size, remote.modified, remote.target or "")
    if is_truncated or not all(map(manifests.fits, found)) or manifests.size_of(found) > manifests.MAX_SIZE:
        raise manifests.too_large(LAYER)
    found |= {
        path: entry
        for path, entry in earlier.items()
        if path in found and entry.kind == "file" and found[path][:4] == entry[:4]
    }
    left = batch.allowance.left
    batch_lock = asyncio.Lock()

    async def fetch(path: str) -> None:
        nonlocal left
        with tempfile.SpooledTemporaryFile(_CHUNK_BYTES, dir=str(batch.folder)) as spool:
            try:
                async with files.read(f"{LAYER}/{path}") as (remote, pieces):
                    if remote.size > left:
                        raise batch.allowance.refusal
                    left -= remote.size
                    async for piece in pieces:
                        if remote.size > _CHUNK_BYTES:
                            await to_thread_uncancellable(spool.write, piece)
                        else:
                            spool.write(piece)
            except SandboxError as error:
                if error.reason != "no_such_file":
                    raise
                del found[path]
                return
            spool.seek(0)
            async with batch_lock:
                found[path] = await to_thread_uncancellable(
                    batch.add, spool.read, found[path]._replace(size=remote.size)
                )

    changed = [path for path, entry in found.items() if entry.kind == "file" and not entry.content]
    await for_each_concurrently(changed, fetch)
    try:
        return await asyncio.to_thread(manifests.decode, manifests.encode(dict(sorted(found.items()))))
    except ValueError as error:
        raise SandboxError(
            "guest_error", f"The sandbox's files cannot be saved: {error}.", "Remove that file."
        ) from None


async def fill(files: GuestFiles, blobs: Blobs, manifest: Manifest) -> None:
    """Write a manifest's files into an empty layer. Symlinks come last, so that nothing is written through one."""

    async def content(entry: manifests.ManifestEntry) -> AsyncIterator[bytes]:
        stat_object(blobs, entry)
        with open(blobs.object(entry.content), "rb") as file:
            if entry.size > _CHUNK_BYTES:
                while chunk := await to_thread_uncancellable(file.read, _CHUNK_BYTES):
                    yield chunk
            elif data := file.read():
                yield data

    def all_of(kind: str) -> list[tuple[str, manifests.ManifestEntry]]:
        return [(path, entry) for path, entry in manifest.items() if entry.kind == kind]

    regular = all_of("file")
    for at in range(0, len(regular), _FILES_PER_WRITE):
        group = regular[at : at + _FILES_PER_WRITE]
        await files.write(*(FileToWrite(f"{LAYER}/{path}", content(e), e.mode, e.modified, True) for path, e in group))
    await for_each_concurrently(all_of("folder"), lambda item: files.mkdir(f"{LAYER}/{item[0]}", item[1].mode))
    await for_each_concurrently(all_of("link"), lambda item: files.symlink(f"{LAYER}/{item[0]}", item[1].content))
