"""A snapshot as one file.

    sandbox-kernel snapshot 1\\n
    a gzip stream of:  the name and `About` as JSON, and then each manifest, all after their lengths in 8 bytes;
                       and the bytes of each distinct file, in the order in which the manifests first name it
    the SHA-256 of all that comes before it, in 32 bytes

No path in it is used while it is read. Contents are stored under the digests that they turn out to have.
"""

import gzip
import hashlib
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec

from ...errors import SandboxError
from ...policy import values
from ...text import printable
from . import manifest as manifests
from .blobs import BlobBatch, Blobs, damaged_store_error
from .catalog import SnapshotMetadata, SnapshotRecord
from .folders import stat_object
from .manifest import ManifestEntry

FORMAT = 1
_START = b"sandbox-kernel snapshot "
_CHUNK = 1 << 20
_MAX_HEAD = 8 << 20

OnProgress = Callable[[int, int], object]
"""Told the bytes that are done, and their total. It may raise to end the work."""


class _Head(msgspec.Struct):
    name: str
    about: SnapshotMetadata


class _Summed:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.digest, self._write = hashlib.sha256(), write

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._write(data)
        return len(data)

    def flush(self) -> None:
        pass


def write(blobs: Blobs, record: SnapshotRecord, into: Callable[[bytes], object], progress: OnProgress) -> None:
    out = _Summed(into)
    out.write(b"%s%d\n" % (_START, FORMAT))
    parts = [blobs.manifest_bytes(digest) for digest in record.manifests]
    contents = _contents([manifests.decode(part) for part in parts])
    done, total = 0, sum(entry.size for entry in contents.values())
    with gzip.GzipFile("", "wb", 1, out, mtime=0) as stream:
        for part in (msgspec.json.encode(_Head(record.name or record.id, record.about)), *parts):
            stream.write(len(part).to_bytes(8) + part)
        for digest, entry in contents.items():
            stat_object(blobs, entry)
            with open(blobs.object(digest), "rb") as file:
                found = hashlib.sha256()
                while chunk := file.read(_CHUNK):
                    found.update(chunk)
                    stream.write(chunk)
                    progress(done := done + len(chunk), total)
            if found.hexdigest() != digest:
                raise damaged_store_error(blobs.object(digest))
    into(out.digest.digest())


class ArchiveReader:
    """Checks the whole file's sum before it takes anything from it."""

    def __init__(self, file: BinaryIO, path: str, progress: OnProgress) -> None:
        self._file, self._path, self._progress = file, path, progress
        self._end = os.fstat(file.fileno()).st_size - hashlib.sha256().digest_size
        first = file.readline(100)
        if not (version := re.fullmatch(re.escape(_START) + rb"(\d+)\n", first)):
            raise self._refusal("it is not a snapshot", "Give a file that `jupyter sandbox snapshot export` wrote.")
        if int(version[1]) != FORMAT:
            raise self._refusal(f"it has format {int(version[1])}, which is not known here", "Upgrade sandbox-kernel.")
        digest = hashlib.sha256(first)
        while chunk := self.read(_CHUNK):
            digest.update(chunk)
            progress(file.tell() // 2, self._end)
        if digest.digest() != file.read():
            raise self._refusal("it is damaged or cut short, since its checksum is wrong")
        file.seek(len(first))
        self._stream = gzip.GzipFile("", "rb", fileobj=self)  # type: ignore[call-overload]

    def read(self, size: int) -> bytes:
        return self._file.read(max(0, min(size, self._end - self._file.tell())))

    def take(self, batch: BlobBatch, check_name: Callable[[str], object]) -> tuple[str, SnapshotMetadata]:
        try:
            head = msgspec.json.decode(self._part(_MAX_HEAD), type=_Head)
            about = head.about
            for image in (about.image, about.base_image):
                values.image(image)
            check_name(values.name(head.name))
            parts = [
                manifests.decode(self._part(manifests.MAX_BYTES)) for _ in range(1 if about.workspace is None else 2)
            ]
            for digest, entry in _contents(parts).items():
                if batch.add(self._stream.read, entry) != entry:
                    raise ValueError(f"the content {digest[:12]} is not what it should be")
                self._progress((self._end + self._file.tell()) // 2, self._end)
            if self._stream.read(1):
                raise ValueError("it goes on past its end")
        except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._refusal(f"it is damaged ({printable(str(error), 300)})") from None
        about.layer, about.workspace = [*map(batch.add_manifest, parts), None][:2]  # type: ignore[assignment]
        about.size, about.files = sum(map(manifests.size_of, parts)), sum(map(len, parts))
        return head.name, about

    def _part(self, most: int) -> bytes:
        if (size := int.from_bytes(self._stream.read(8))) > most:
            raise ValueError("a part of it is too long")
        return bytes(self._stream.read(size))

    def _refusal(self, why: str, hint: str = "Export it again, and copy it in binary mode.") -> SandboxError:
        return SandboxError("bad_archive", printable(f"{self._path} cannot be imported: {why}."), hint)


def _contents(parts: list[manifests.Manifest]) -> dict[str, ManifestEntry]:
    found: dict[str, ManifestEntry] = {}
    for entry in (entry for part in parts for entry in part.values() if entry.kind == "file"):
        if found.setdefault(entry.content, entry).size != entry.size:
            raise ValueError("one content has two sizes")
    return found
