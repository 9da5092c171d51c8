"""Reading the server's name from the start of a TLS connection (RFC 8446 section 4.1.2, RFC 6066 section 3)."""

from .hosts import Host, parse_host

MAX_BYTES = 64 * 1024

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_MAX_RECORD = 1 << 14


class Incomplete(Exception):
    """More bytes are needed."""


def is_tls(data: bytes) -> bool:
    """Return True if the data could begin a TLS record.

    Any type of record counts, since a server may skip some before the hello.
    """
    return bool(data) and 20 <= data[0] <= 24 and data[1:2] in (b"", b"\x03")


def server_name(data: bytes) -> Host | None:
    """Return the server name in a ClientHello, or None if it has none.

    Raise Incomplete if more bytes are needed, and ValueError for anything that a server might read differently.
    """
    hello = _Reader(_hello(data))
    hello.take(2 + 32)  # the version, and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, and the compression methods
        hello.vector(width)
    extensions = hello.vector(2) if hello.left else _Reader(b"")
    names = []
    while extensions.left:
        kind = extensions.number(2)
        body = extensions.vector(2)
        if kind == _SERVER_NAME:
            listed = body.vector(2)
            name_kind = listed.number(1)
            name = listed.vector(2)
            if name_kind or listed.left or body.left:
                raise ValueError("its list of names is malformed")
            names.append(name.take(name.left))
    if hello.left or len(names) > 1:
        raise ValueError("it holds more than a hello with one name")
    return parse_host(names[0].decode("latin-1")) if names else None


def _hello(data: bytes) -> bytes:
    """Return the body of the ClientHello, which may be split over any number of records."""
    message = bytearray()
    offset = 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        size = int.from_bytes(data[offset + 3 : offset + 5])
        if offset + size > MAX_BYTES:
            raise ValueError("it is longer than 64 KiB")
        if len(data) < offset + 5:
            raise Incomplete
        if data[offset] != _HANDSHAKE or data[offset + 1] != 3 or not 0 < size <= _MAX_RECORD:
            raise ValueError("it does not begin with a hello")
        if len(data) < offset + 5 + size:
            raise Incomplete
        message += data[offset + 5 : offset + 5 + size]
        offset += 5 + size
    if message[0] != _CLIENT_HELLO or len(message) != 4 + int.from_bytes(message[1:4]):
        raise ValueError("it does not begin with one hello")
    return bytes(message[4:])


class _Reader:
    """A cursor over the fields of a TLS message."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    @property
    def left(self) -> int:
        return len(self._data) - self._offset

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("a field runs past its end")
        self._offset += size
        return self._data[self._offset - size : self._offset]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def vector(self, width: int) -> "_Reader":
        """Read a field that begins with its own length, in `width` bytes."""
        return _Reader(self.take(self.number(width)))
