"""Contents, each kept once under its SHA-256.

objects/XX/DIGEST   a file's bytes
manifests/DIGEST    a folder's listing
trees/DIGEST/       that folder, made of hard links to the objects, for a box to lay its changes over
drafts/             what is being written; nothing gets one of the names above until it is whole and on the disk
lock                shared by whoever reads or adds, and held alone to remove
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
from ...hostfs.removal import remove_tree
from . import manifest as manifests
from .manifest import Manifest, ManifestEntry

_CHUNK = 1 << 20
_ZEROS = bytes(_CHUNK)
_FEW = 32
_BLOCK = 4096

Read = Callable[[int], bytes]


@dataclass(frozen=True)
class StorageAllowance:
    left: int
    refusal: SandboxError


class BatchCancelled(Exception):
    """Whoever wanted it has gone."""


def charged_size(size: int) -> int:
    """Even an empty file takes an inode."""
    return size - size % _BLOCK + _BLOCK


class Blobs:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.objects, self.manifests, self.trees, self.drafts = (
            top / name for name in ("objects", "manifests", "trees", "drafts")
        )

    def object(self, digest: str) -> str:
        return f"{self.objects}/{digest[:2]}/{digest}"

    def manifest_bytes(self, digest: str) -> bytes:
        data = (self.manifests / digest).read_bytes()
        if hashlib.sha256(data).hexdigest() != digest:
            raise damaged_store_error(self.manifests / digest)
        return data

    def manifest(self, digest: str) -> Manifest:
        return manifests.decode(self.manifest_bytes(digest))

    @contextlib.contextmanager
    def shared_lock(self) -> Iterator[None]:
        with self._lock() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    @contextlib.contextmanager
    def exclusive_lock(self, patience: float) -> Iterator[bool]:
        """Whether nothing else uses them, which then stays so."""
        deadline = time.monotonic() + patience
        with self._lock() as lock:
            while not (is_alone := try_lock(lock.fileno())) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield is_alone

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """A new folder, for use within `in_use`."""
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
    """The contents that one snapshot adds. For one thread at a time."""

    def __init__(self, blobs: Blobs, folder: Path, room: StorageAllowance) -> None:
        self.blobs, self.folder, self.room = blobs, folder, room
        self.added = 0
        self.cancelled = threading.Event()
        self._new: dict[str, str] = {}
        """Where each is now, by where it will be."""

    def add(self, read: Read, like: ManifestEntry) -> ManifestEntry:
        """Up to as many bytes as the entry says. The digest is never anybody's word."""
        if like.size <= _CHUNK:
            data = b"".join(self._chunks(read, like.size))
            digest, size = hashlib.sha256(data).hexdigest(), len(data)
            if not self._has(place := self.blobs.object(digest)):
                self._keep(place, self._write(iter([data]), like)[0], size)
        else:
            # One that does not fit may be there already, so it is still read.
            fits = self.added + like.size <= self.room.left
            path, digest, size = self._write(self._chunks(read, like.size), like if fits else None)
            if self._has(place := self.blobs.object(digest)):
                os.unlink(path)
            elif fits:
                self._keep(place, path, size)
            else:
                raise self.room.refusal
        return like._replace(size=size, content=digest)

    def add_manifest(self, manifest: Manifest) -> str:
        data = manifests.encode(manifest)
        if len(data) > manifests.MAX_BYTES:
            raise manifests.too_large("The sandbox")
        digest = hashlib.sha256(data).hexdigest()
        if not self._has(place := str(self.blobs.manifests / digest)):
            self._keep(place, self._write(iter([data]), manifests.entry("file", 0, 0, time.time_ns()))[0], len(data))
        return digest

    def open(self, digest: str) -> io.BufferedReader:
        place = self.blobs.object(digest)
        return open(self._new.get(place, place), "rb")

    def commit(self) -> None:
        """Manifests go last, so that all which one names is there."""
        self._check()
        flush(self.folder, list(self._new.values()))
        folders = {os.path.dirname(place) for place in self._new}
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        for place in sorted(self._new, key=lambda place: place.startswith(str(self.blobs.manifests))):
            os.rename(self._new[place], place)
        flush(self.folder, [*folders, str(self.blobs.objects)] if folders else [])
        self._new = {}

    def _has(self, place: str) -> bool:
        return place in self._new or os.path.exists(place)

    def _keep(self, place: str, path: str, size: int) -> None:
        self.added += charged_size(size)
        if self.added > self.room.left:
            raise self.room.refusal
        self._new[place] = path

    def _write(self, chunks: Iterator[bytes], like: ManifestEntry | None) -> tuple[str, str, int]:
        """With the entry's mode and time, a tree can link to it. With no entry, the bytes are only looked at."""
        path, digest, size = f"{self.folder}/{len(self._new)}", hashlib.sha256(), 0
        with open(path, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                file.seek(len(chunk), os.SEEK_CUR) if chunk == _ZEROS or not like else file.write(chunk)
            if like:
                file.truncate()
                os.fchmod(file.fileno(), like.mode)
                os.utime(file.fileno(), ns=(like.modified, like.modified))
        return path, digest.hexdigest(), size

    def _chunks(self, read: Read, left: int) -> Iterator[bytes]:
        self._check()
        while left and (chunk := read(min(left, _CHUNK))):
            left -= len(chunk)
            yield chunk
            self._check()

    def _check(self) -> None:
        if self.cancelled.is_set():
            raise BatchCancelled


def flush(folder: Path, paths: list[str] | None = None) -> None:
    """To the disk. One call for the whole file system is far quicker than one for each of many files."""
    if paths is None or len(paths) > _FEW:
        whole = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", lambda _: os.sync())
        with _opened(str(folder)) as descriptor:
            if whole(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def damaged_store_error(path: object) -> SandboxError:
    hint = "Delete the snapshots that fail so, and save or import them again."
    return SandboxError("store_failed", f"The snapshot store is damaged: {path} is missing or has changed.", hint)
