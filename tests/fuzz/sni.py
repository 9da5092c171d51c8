"""The TLS ClientHello, from which the proxy reads the server's name.

An input is one byte and then the data. If the byte is 0, the data is what the guest sends. Otherwise the data is a
hello's body, which is wrapped here in records of valid lengths; the byte chooses their sizes.
"""

import contextlib
import ssl

from sandbox_kernel.policy import sni
from sandbox_kernel.policy.hosts import parse_host

from .support import split

INCOMPLETE = object()
REFUSED = object()


def seeds() -> list[bytes]:
    found = []
    for name in ("example.test", "A-1.b_2.Example.test", None):
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.maximum_version = version
            outgoing = ssl.MemoryBIO()
            with contextlib.suppress(ssl.SSLWantReadError):
                context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
            record = outgoing.read()
            found += [b"\x00" + record, b"\x47" + record[9:]]
    return found


def check(data: bytes) -> bool:
    if not data:
        return False
    if data[0] == 0:
        stream = data[1:]
    else:
        message = b"\x01" + len(data[1:]).to_bytes(3) + data[1:]
        stream = _in_records(split(message, data[0]))
        assert _read(stream) is not INCOMPLETE
        assert _read(stream) == _read(_in_records([message])), "the result depends on the record sizes"
    result = _read(stream)
    for size in (*range(min(len(stream), 7)), len(stream) // 2, max(len(stream) - 1, 0)):
        assert _read(stream[:size]) in (INCOMPLETE, result), "the result depends on how much has arrived"
    if result in (INCOMPLETE, REFUSED):
        return False
    assert sni.is_tls(stream)
    assert _read(stream + b"\x16\x03\x03\xff\xff") == result, "bytes after the hello change the result"
    for name in _names_seen_by_openssl(stream):
        assert (parse_host(name) if name else None) == result, "a server reads another name than the proxy"
    return True


def _in_records(pieces: list[bytes]) -> bytes:
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)


def _read(stream: bytes) -> object:
    try:
        return sni.server_name(stream)
    except sni.Incomplete:
        return INCOMPLETE
    except ValueError:
        return REFUSED


_names: list[str | None] = []
_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_server.sni_callback = lambda _connection, name, _context: _names.append(name)


def _names_seen_by_openssl(stream: bytes) -> list[str | None]:
    """Return the name that a real server reads, or an empty list if it refuses the hello before that."""
    _names.clear()
    incoming = ssl.MemoryBIO()
    incoming.write(stream)
    with contextlib.suppress(ssl.SSLError):
        _server.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return list(_names)
