"""Tar files, written piece by piece so that none is ever whole in memory or on the disk."""

import errno
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

_CHUNK = 1 << 20


def header(
    path: str, kind: bytes, mode: int, modified: int = 0, owner: int = 0, size: int = 0, link: str = ""
) -> bytes:
    """`modified` is in nanoseconds."""
    member = tarfile.TarInfo(path.lstrip("/"))
    member.type, member.mode, member.mtime = kind, mode & 0o7777, max(0, modified // 10**9)
    member.uid, member.gid, member.size, member.linkname = owner, owner, size, link
    return member.tobuf(tarfile.GNU_FORMAT)


def content(file: BinaryIO, size: int) -> Iterator[bytes]:
    left = size
    while left:
        if not (chunk := file.read(min(left, _CHUNK))):
            raise OSError(errno.EBUSY, "It changed while it was being read")
        left -= len(chunk)
        yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)


def gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Into few large ones."""
    waiting = bytearray()
    for piece in pieces:
        waiting += piece
        if len(waiting) >= _CHUNK:
            yield bytes(waiting)
            waiting.clear()
    if waiting:
        yield bytes(waiting)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether a relative path is left out, by the rules of .dockerignore."""
    from docker.utils.build import Pattern

    rules = [rule for rule in map(Pattern, patterns) if rule.dirs]

    def is_left_out(path: str) -> bool:
        parts = path.split("/")
        forms = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
        return next((not rule.exclusion for rule in reversed(rules) if any(map(rule.match, forms))), False)

    return is_left_out
