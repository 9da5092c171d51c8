"""Tar archives that are written piece by piece, so that none is ever whole in memory or on disk."""

import errno
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

_CHUNK = 1 << 20


def header(
    path: str, kind: bytes, mode: int, modified: int = 0, owner: int = 0, size: int = 0, link: str = ""
) -> bytes:
    """Return a member's header. `modified` is in nanoseconds, and `link` is a symlink's target."""
    member = tarfile.TarInfo(path.lstrip("/"))
    member.type = kind
    member.mode = mode & 0o7777
    member.mtime = max(0, modified // 10**9)
    member.uid = member.gid = owner
    member.size = size
    member.linkname = link
    return member.tobuf(tarfile.GNU_FORMAT)


def content(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield `size` bytes of a file, and then the padding. Raise OSError if the file is shorter."""
    left = size
    while left:
        chunk = file.read(min(left, _CHUNK))
        if not chunk:
            raise OSError(errno.EBUSY, "It changed while it was being read")
        left -= len(chunk)
        yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces into chunks of about 1 MiB."""
    waiting = bytearray()
    for piece in pieces:
        waiting += piece
        if len(waiting) >= _CHUNK:
            yield bytes(waiting)
            waiting.clear()
    if waiting:
        yield bytes(waiting)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tests whether these .dockerignore patterns exclude a relative path."""
    from docker.utils.build import Pattern

    rules = [rule for rule in map(Pattern, patterns) if rule.dirs]

    def is_excluded(path: str) -> bool:
        parts = path.split("/")
        prefixes = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
        return next((not rule.exclusion for rule in reversed(rules) if any(map(rule.match, prefixes))), False)

    return is_excluded
