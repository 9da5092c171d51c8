"""The content store of snapshots. Each content is kept once, under its SHA-256.

objects/XX/DIGEST   a file's bytes
manifests/DIGEST    a folder's listing
trees/DIGEST/       that folder, made of hard links to the objects, as the lower layer of a box's overlay
drafts/             what is being written; nothing gets one of the names above until it is complete and on the disk
lock                locked shared to read or add, and exclusively to remove
"""

import contextlib
import ctypes
import fcntl
import hashlib
import io
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...api.paths import try_lock
from ...errors import SandboxError
from ...hostfs.folders import remove_tree
from ...hostfs.safe_dir import opened
from . import manifest as manifests
from .manifest import Manifest, ManifestEntry

_CHUNK_SIZE = 1 << 20
_ZEROS = bytes(_CHUNK_SIZE)
_MAX_FSYNCS = 32
_BLOCK_SIZE = 4096

Read = Callable[[int], bytes]


@dataclass(frozen=True)
class StorageAllowance:
    """How many more bytes may be stored, and the error to raise beyond that."""

    left: int
    refusal: SandboxError


class BatchCancelled(Exception):
    """The batch's `cancelled` event was set, because its caller no longer wants the result."""


def charged_size(size: int) -> int:
    """Return how much a content counts against a limit. Even an empty file counts, because it takes an inode."""
    return size - size % _BLOCK_SIZE + _BLOCK_SIZE


class Blobs:
    """The folders of the content store. Hold one of its locks while using them."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self.objects = top / "objects"
        self.manifests = top / "manifests"
        self.trees = top / "trees"
        self.drafts = top / "drafts"

    def object(self, digest: str) -> str:
        """Return the path of the content with this digest."""
        return f"{self.objects}/{digest[:2]}/{digest}"

    def manifest_bytes(self, digest: str) -> bytes:
        """Return a stored manifest. Raise SandboxError if it does not match its digest."""
        data = (self.manifests / digest).read_bytes()
        if hashlib.sha256(data).hexdigest() != digest:
            raise damaged_store_error(self.manifests / digest)
        return data

    def manifest(self, digest: str) -> Manifest:
        return manifests.decode(self.manifest_bytes(digest))

    @contextlib.contextmanager
    def shared_lock(self) -> Iterator[None]:
        """Keep anything from being removed during the block."""
        with self._lock() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    @contextlib.contextmanager
    def exclusive_lock(self, patience: float) -> Iterator[bool]:
        """Try for `patience` seconds to become the store's only user. Yield True if that succeeded."""
        deadline = time.monotonic() + patience
        with self._lock() as lock:
            while not (is_locked := try_lock(lock.fileno())) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield is_locked

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a new folder, and remove it afterwards. The caller must hold the shared lock."""
        folder = self.drafts / secrets.token_hex(6)
        try:
            folder.mkdir()
            yield folder
        finally:
            remove_tree(folder)

    def _lock(self) -> IO[str]:
        for folder in (self.top, self.objects, self.manifests, self.trees, self.drafts):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return (self.top / "lock").open("a+")


class BlobBatch:
    """The contents that one snapshot adds. They enter the store at `commit`. It is not thread-safe."""

    def __init__(self, blobs: Blobs, folder: Path, allowance: StorageAllowance) -> None:
        self.blobs = blobs
        self.folder = folder
        self.allowance = allowance
        self.added = 0
        self.cancelled = threading.Event()
        self._new: dict[str, str] = {}
        """The temporary path of each new content, by its final path."""

    def add(self, read: Read, like: ManifestEntry) -> ManifestEntry:
        """Store up to `like.size` bytes from `read`. Return the entry with their real size and digest."""
        if like.size <= _CHUNK_SIZE:
            data = b"".join(self._chunks(read, like.size))
            digest = hashlib.sha256(data).hexdigest()
            size = len(data)
            destination = self.blobs.object(digest)
            if not self._has(destination):
                self._register(destination, self._write(iter([data]), like)[0], size)
        else:
            # A file that does not fit is still read, because the store may have its content already.
            fits = self.added + like.size <= self.allowance.left
            path, digest, size = self._write(self._chunks(read, like.size), like if fits else None)
            destination = self.blobs.object(digest)
            if self._has(destination):
                os.unlink(path)
            elif fits:
                self._register(destination, path, size)
            else:
                raise self.allowance.refusal
        return like._replace(size=size, content=digest)

    def add_manifest(self, manifest: Manifest) -> str:
        """Store a manifest, and return its digest."""
        data = manifests.encode(manifest)
        if len(data) > manifests.MAX_BYTES:
            raise manifests.too_large("The sandbox")
        digest = hashlib.sha256(data).hexdigest()
        destination = str(self.blobs.manifests / digest)
        if not self._has(destination):
            path, _, size = self._write(iter([data]), manifests.entry("file", 0, 0, time.time_ns()))
            self._register(destination, path, size)
        return digest

    def open(self, digest: str) -> io.BufferedReader:
        """Open a content that is in the store or in this batch."""
        destination = self.blobs.object(digest)
        return open(self._new.get(destination, destination), "rb")

    def commit(self) -> None:
        """Move the new contents into the store. Manifests go last, so a stored one never names a missing content."""
        self._raise_if_cancelled()
        flush(self.folder, list(self._new.values()))
        folders = {os.path.dirname(destination) for destination in self._new}
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        for destination in sorted(self._new, key=lambda destination: destination.startswith(str(self.blobs.manifests))):
            os.rename(self._new[destination], destination)
        flush(self.folder, [*folders, str(self.blobs.objects)] if folders else [])
        self._new = {}

    def _has(self, destination: str) -> bool:
        return destination in self._new or os.path.exists(destination)

    def _register(self, destination: str, path: str, size: int) -> None:
        self.added += charged_size(size)
        if self.added > self.allowance.left:
            raise self.allowance.refusal
        self._new[destination] = path

    def _write(self, chunks: Iterator[bytes], like: ManifestEntry | None) -> tuple[str, str, int]:
        """Write a temporary file, and return its path, digest and size. Without `like`, the file stays empty.

        The file gets the entry's mode and time, so that a tree can hold a hard link to it.
        """
        path = f"{self.folder}/{len(self._new)}"
        digest = hashlib.sha256()
        size = 0
        with open(path, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                if like and chunk != _ZEROS:
                    file.write(chunk)
                else:
                    file.seek(len(chunk), os.SEEK_CUR)
            if like:
                file.truncate()
                os.fchmod(file.fileno(), like.mode)
                os.utime(file.fileno(), ns=(like.modified, like.modified))
        return path, digest.hexdigest(), size

    def _chunks(self, read: Read, left: int) -> Iterator[bytes]:
        self._raise_if_cancelled()
        while left and (chunk := read(min(left, _CHUNK_SIZE))):
            left -= len(chunk)
            yield chunk
            self._raise_if_cancelled()

    def _raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise BatchCancelled


def flush(folder: Path, paths: list[str] | None = None) -> None:
    """Write `paths` to the disk. For many paths or None, sync the whole file system of `folder`, which is quicker."""
    if paths is None or len(paths) > _MAX_FSYNCS:
        syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", lambda _: os.sync())
        with opened(folder) as descriptor:
            if syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return
    for path in paths:
        with opened(path) as descriptor:
            os.fsync(descriptor)


def damaged_store_error(path: object) -> SandboxError:
    hint = "Delete the snapshots that give this error, and save or import them again."
    return SandboxError("store_failed", f"The snapshot store is damaged: {path} is missing or has changed.", hint)
