"""The cookies and download tokens that a preset's hosts have issued, which the guest may therefore send back.

A token is taken only from a part of a reply that the service itself writes, never from a file that its users could have
uploaded.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterable

import h11
import msgspec

from ..policy.downloads import LFS_BATCH, MAX_QUERY_BYTES

MAX_TOKENS = 20_000
"""Past this number the oldest are forgotten."""
HUBS = frozenset({"@huggingface", "@github"})
"""The presets in which one host issues tokens for the others."""

_XET_TOKEN_PATH = rb"(?!.*/(resolve|raw|blob)/.*/api/).*/api/[a-z]+/([^/]+/){1,2}xet-read-token(/[^/]+)?"

Header = tuple[bytes, bytes]


class _Action(msgspec.Struct):
    header: dict[str, str] | None = None


class _LfsObject(msgspec.Struct):
    actions: dict[str, _Action] | None = None


class _Grant(msgspec.Struct, rename="camel"):
    """The reply to a Git LFS batch, or to a request for a token to Hugging Face's Xet storage."""

    objects: list[_LfsObject] = []
    access_token: str | None = None

    def headers(self) -> Iterable[Header]:
        if self.access_token:
            yield _bearer(self.access_token.encode())
        for item in self.objects:
            download = (item.actions or {}).get("download", _Action())
            yield from ((name.encode(), value.encode()) for name, value in (download.header or {}).items())


class IssuedTokens:
    """The tokens issued to one sandbox. A token is valid for all hosts of the preset whose host issued it."""

    def __init__(self) -> None:
        self._digests: dict[bytes, None] = {}

    def has(self, presets: Collection[str], header: Header) -> bool:
        """Return whether a host of one of these presets issued this header. Ask about each cookie separately."""
        return any(_digest(preset, header) in self._digests for preset in presets)

    def learn_from_head(self, presets: Collection[str], head: h11.Response) -> None:
        """Remember the cookies and tokens in a reply's headers."""
        for name, value in head.headers:
            if name == b"set-cookie":
                self._add(presets, (b"cookie", value.partition(b";")[0].strip()))
            elif name == b"x-xet-access-token":
                self._add(presets, _bearer(value))

    def body_reader(self, presets: Collection[str], method: bytes, target: bytes) -> Callable[[bytes], None] | None:
        """Return a function to call with each piece of the reply's body, or None if this request gets no token."""
        path = target.partition(b"?")[0]
        is_for_lfs = method == b"POST" and re.fullmatch(LFS_BATCH.path, path)
        if not (presets and (is_for_lfs or ("@huggingface" in presets and re.fullmatch(_XET_TOKEN_PATH, path)))):
            return None
        body = bytearray()

        def read(piece: bytes) -> None:
            # The client may use a token as soon as it has the last piece, so this cannot wait for the reply's end.
            if len(body) <= MAX_QUERY_BYTES:
                body.extend(piece)
                with contextlib.suppress(msgspec.DecodeError, RecursionError):
                    if piece.rstrip().endswith(b"}"):
                        for header in msgspec.json.decode(body, type=_Grant).headers():
                            self._add(presets, header)

        return read

    def _add(self, presets: Collection[str], header: Header) -> None:
        for digest in (_digest(preset, header) for preset in presets):
            self._digests.pop(digest, None)
            self._digests[digest] = None
            if len(self._digests) > MAX_TOKENS:
                del self._digests[next(iter(self._digests))]


def _bearer(token: bytes) -> Header:
    return b"authorization", b"Bearer " + token


def _digest(preset: str, header: Header) -> bytes:
    name, value = header
    return hashlib.sha256(b"\n".join((preset.encode(), name.lower(), value))).digest()
