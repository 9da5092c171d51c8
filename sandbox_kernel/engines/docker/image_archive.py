"""Reading an image's archive, as `docker save` writes it. Imported on first use, since it loads four decompressors."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import zstandard

_CHUNK_SIZE = 1 << 20


def read_contents(archive: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the content of the archive's files, with each layer decompressed. Raise OSError if one is damaged.

    Docker's classic store saves plain layers. The containerd store saves them as it keeps them, which is compressed.
    """
    try:
        with tarfile.open(fileobj=_ChunkReader(archive), mode="r|", bufsize=_CHUNK_SIZE) as members:
            for member in members:
                if member.isfile() and isinstance(file := members.extractfile(member), io.BufferedReader):
                    content = _decompressed(file)
                    while chunk := content.read(_CHUNK_SIZE):
                        yield chunk
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise OSError(f"its archive is damaged ({error})") from error


def _decompressed(file: io.BufferedReader) -> IO[bytes] | io.BufferedIOBase:
    start = file.peek()
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":  # the second is a skippable frame
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    return file


class _ChunkReader(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
