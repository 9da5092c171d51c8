"""Write a snapshot to one file for export, and read such a file for import. The format is:

    sandbox-kernel snapshot 1\\n
    a gzip stream of:  the name and the metadata as JSON, and then each manifest, each after its length in 8 bytes;
                       and the bytes of each distinct file, in the order in which the manifests first name it
    the SHA-256 of all that comes before it, in 32 bytes

The reader uses no path from the file. It stores each content under the digest that it computes itself.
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
_MAGIC = b"sandbox-kernel snapshot "
_CHUNK_SIZE = 1 << 20
_MAX_HEADER_BYTES = 8 << 20

OnProgress = Callable[[int, int], object]
"""Gets the bytes that are done, and their total. It may raise an exception to stop the work."""


class _Header(msgspec.Struct):
    name: str
    about: SnapshotMetadata


class _ChecksumWriter:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.digest = hashlib.sha256()
        self._write = write

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._write(data)
        return len(data)

    def flush(self) -> None:
        pass


def write(blobs: Blobs, record: SnapshotRecord, into: Callable[[bytes], object], progress: OnProgress) -> None:
    """Pass the archive of a snapshot to `into`, piece by piece. Raise SandboxError if the store is damaged."""
    out = _ChecksumWriter(into)
    out.write(b"%s%d\n" % (_MAGIC, FORMAT))
    parts = [blobs.manifest_bytes(digest) for digest in record.manifests]
    contents = _contents([manifests.decode(part) for part in parts])
    total = sum(entry.size for entry in contents.values())
    done = 0
    with gzip.GzipFile("", "wb", 1, out, mtime=0) as stream:
        for part in (msgspec.json.encode(_Header(record.name or record.id, record.about)), *parts):
            stream.write(len(part).to_bytes(8) + part)
        for digest, entry in contents.items():
            stat_object(blobs, entry)
            with open(blobs.object(digest), "rb") as file:
                found = hashlib.sha256()
                while chunk := file.read(_CHUNK_SIZE):
                    found.update(chunk)
                    stream.write(chunk)
                    done += len(chunk)
                    progress(done, total)
            if found.hexdigest() != digest:
                raise damaged_store_error(blobs.object(digest))
    into(out.digest.digest())


class ArchiveReader:
    """An archive that may be hostile. Creating the reader verifies the checksum of the whole file.

    Anything that is wrong with the file raises SandboxError.
    """

    def __init__(self, file: BinaryIO, path: str, progress: OnProgress) -> None:
        self._file = file
        self._path = path
        self._progress = progress
        self._end = os.fstat(file.fileno()).st_size - hashlib.sha256().digest_size
        first = file.readline(100)
        if not (version := re.fullmatch(re.escape(_MAGIC) + rb"(\d+)\n", first)):
            raise self._refusal("it is not a snapshot", "Give a file that `jupyter sandbox snapshot export` wrote.")
        if int(version[1]) != FORMAT:
            raise self._refusal(f"it has format {int(version[1])}, which is not known here", "Upgrade sandbox-kernel.")
        digest = hashlib.sha256(first)
        while chunk := self.read(_CHUNK_SIZE):
            digest.update(chunk)
            progress(file.tell() // 2, self._end)
        if digest.digest() != file.read():
            raise self._refusal("it is damaged or cut short, since its checksum is wrong")
        file.seek(len(first))
        self._stream = gzip.GzipFile("", "rb", fileobj=self)  # type: ignore[call-overload]

    def read(self, size: int) -> bytes:
        """Read raw bytes, up to the checksum. The gzip stream calls this."""
        return self._file.read(max(0, min(size, self._end - self._file.tell())))

    def take(self, batch: BlobBatch, check_name: Callable[[str], object]) -> tuple[str, SnapshotMetadata]:
        """Add the archive's contents to `batch`, and return the snapshot's name and metadata.

        `check_name` can refuse the name before any content is stored.
        """
        try:
            header = msgspec.json.decode(self._read_part(_MAX_HEADER_BYTES), type=_Header)
            about = header.about
            for image in (about.image, about.base_image):
                values.image(image)
            check_name(values.name(header.name))
            count = 1 if about.workspace is None else 2
            parts = [manifests.decode(self._read_part(manifests.MAX_BYTES)) for _ in range(count)]
            for digest, entry in _contents(parts).items():
                if batch.add(self._stream.read, entry) != entry:
                    raise ValueError(f"the content {digest[:12]} does not match its digest")
                self._progress((self._end + self._file.tell()) // 2, self._end)
            if self._stream.read(1):
                raise ValueError("it has extra data at its end")
        except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._refusal(f"it is damaged ({printable(str(error), 300)})") from None
        about.layer = batch.add_manifest(parts[0])
        if about.workspace is not None:
            about.workspace = batch.add_manifest(parts[1])
        about.size = sum(map(manifests.size_of, parts))
        about.files = sum(map(len, parts))
        return header.name, about

    def _read_part(self, max_size: int) -> bytes:
        if (size := int.from_bytes(self._stream.read(8))) > max_size:
            raise ValueError("a part of it is too long")
        return bytes(self._stream.read(size))

    def _refusal(self, reason: str, hint: str = "Export it again, and copy it in binary mode.") -> SandboxError:
        return SandboxError("bad_archive", printable(f"{self._path} cannot be imported: {reason}."), hint)


def _contents(parts: list[manifests.Manifest]) -> dict[str, ManifestEntry]:
    """Return an entry for each distinct file content, by digest, in the order of first mention."""
    found: dict[str, ManifestEntry] = {}
    for entry in (entry for part in parts for entry in part.values() if entry.kind == "file"):
        if found.setdefault(entry.content, entry).size != entry.size:
            raise ValueError("one content has two sizes")
    return found
