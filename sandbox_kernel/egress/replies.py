"""Passing on a server's reply, with any echo of a secret taken out."""

import zlib
from collections.abc import Callable, Iterable, Iterator

import h11

from ..wire.http import Peer
from .scrub import Scrubber
from .substitution import Headers

FRAMING = {b"content-length", b"transfer-encoding"}
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_PIECE = 256 * 1024
_MAX_EXPANSION = 200

Head = h11.Response | h11.InformationalResponse


class Unreadable(Exception):
    """A body cannot be scrubbed. The text says what it does instead."""


def header(message: h11.Request | Head, name: bytes) -> bytes:
    return b",".join(value for key, value in message.headers if key == name).lower()


def end_to_end(message: h11.Request | Head, *more: bytes) -> Headers:
    listed = (word.strip() for word in header(message, b"connection").split(b","))
    dropped = ({*_HOP_BY_HOP, *listed} - FRAMING) | set(more)
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def rewritten(head: Head, scrubber: Scrubber, more: Headers, dropped: Iterable[bytes] = ()) -> Head:
    headers = [
        (scrubber.whole(name), value if name.lower() in FRAMING else scrubber.whole(value))
        for name, value in end_to_end(head, *dropped)
    ]
    return type(head)(status_code=head.status_code, headers=[*headers, *more], reason=scrubber.whole(head.reason))


async def pass_on(
    head: h11.Response,
    server: Peer,
    client: Peer,
    scrubber: Scrubber,
    must_read: bool,
    more: Headers,
    watch: Callable[[bytes], None] | None,
) -> None:
    """Send a reply on to the client. `watch` is given each piece of the body first.

    With `must_read`, a body that is compressed although we asked for none is unpacked, or else refused.
    """
    encoding = header(head, b"content-encoding") if must_read else b""
    unpacker = None if encoding in (b"", b"identity") else _Unpacker(encoding)
    await client.send(rewritten(head, scrubber, more, (b"content-encoding", *FRAMING) if unpacker else ()))
    while isinstance(event := await server.receive(), h11.Data):
        for piece in unpacker.pieces(event.data) if unpacker else (event.data,):
            if watch:
                watch(piece)
            if safe := scrubber.part(piece) if must_read else piece:
                await client.send(h11.Data(safe))
    if rest := scrubber.rest():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())


class _Unpacker:
    def __init__(self, encoding: bytes) -> None:
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise Unreadable("is compressed in a way that cannot be checked for secrets")
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._room = 64 << 20
        self._may_be_bare = encoding == b"deflate"

    def pieces(self, data: bytes) -> Iterator[bytes]:
        if self._may_be_bare and data[0] & 15 != zlib.DEFLATED:  # some servers leave zlib's header off
            self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)
        self._may_be_bare = False
        self._room += _MAX_EXPANSION * len(data)
        while True:
            if self._zlib.eof:  # gzip files may follow one another
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._zlib.decompress(data, _PIECE)
            except zlib.error:
                raise Unreadable("has broken compression") from None
            self._room -= len(piece)
            if self._room < 0:
                raise Unreadable(f"unpacks to more than {_MAX_EXPANSION} times its size")
            yield piece
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if not data and (self._zlib.eof or len(piece) < _PIECE):
                return
