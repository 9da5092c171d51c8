"""A DNS stub for programs that ignore the proxy. Each allowed name resolves to a loopback address of its own.

The stub listens on that address, and forwards each connection to the gateway with the name. Nothing here is trusted:
the gateway decides on each connection, as it does for the proxy.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import select
import socket
import struct
import threading
import time

from ...wire import records
from .stream import Stream, in_background

MAX_NAMES = 128
MAX_PORTS = 32

_COMMON_PORTS = (22, 80, 443, 1433, 1521, 3306, 5432, 5672, 6379, 9092, 27017)
"""Ports that get a temporary listener after a lookup, so that the gateway can refuse a connection with a reason."""
_TEMPORARY_SECONDS = 2
_MAX_TEMPORARY = 100
_FIRST_ADDRESS = 0x7F400001  # 127.64.0.1
_PEER_SUFFIX = ".sandbox.internal"

_HEADER = struct.Struct(">HHHHHH")
_TYPE_A = 1
_NO_SUCH_NAME = 3


class DnsQuestion:
    """A DNS query with one question (RFC 1035)."""

    def __init__(self, packet: bytes) -> None:
        """Parse a packet. Raise ValueError for anything but one plain question."""
        labels = []
        offset = _HEADER.size
        try:
            self._id, flags, count, *_ = _HEADER.unpack_from(packet)
            while 0 < packet[offset] < 64:
                end = offset + 1 + packet[offset]
                labels.append(packet[offset + 1 : end].decode("ascii"))
                offset = end
            self.kind, _ = struct.unpack_from(">HH", packet, offset + 1)
        except (IndexError, struct.error):
            raise ValueError("the packet is cut short") from None
        if flags & 0xF800 or count != 1 or packet[offset] or offset > _HEADER.size + 255:
            raise ValueError("the packet is not one plain question")
        self.name = ".".join(labels).lower()
        self._section = packet[_HEADER.size : offset + 5]

    def answer(self, address: str | None) -> bytes:
        """Return the reply. None means "no such name". The TTL is 0, since the network's rules may change."""
        record = b""
        if address and self.kind == _TYPE_A:
            record = struct.pack(">HHHIH", 0xC000 | _HEADER.size, _TYPE_A, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8580 | (0 if address else _NO_SUCH_NAME)
        return _HEADER.pack(self._id, flags, 1, bool(record), 0, 0) + self._section + record


class StubResolver:
    """The name server, and the listeners on the addresses that it has given out. One thread polls them all."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        self._poll = select.epoll()
        self._addresses: dict[str, str] = {}
        """The loopback address of each name, with the latest lookup last."""
        self._unused_addresses = itertools.count(_FIRST_ADDRESS)
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._by_descriptor: dict[int, tuple[socket.socket, str]] = {}
        """Each listener, with the HOST:PORT that it stands for."""
        self._deadlines: dict[tuple[str, int], float] = {}
        """The time at which each temporary listener closes."""
        self._server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        with contextlib.suppress(PermissionError):  # then only the proxy and tunnels on high ports work
            self._server.bind((records.NAME_SERVER, 53))
        self._poll.register(self._server, select.EPOLLIN)
        in_background(self._serve)

    def add_tunnel(self, port: int, endpoint: str) -> None:
        """Forward connections to this port of 127.0.0.1 to `endpoint`, which is HOST:PORT."""
        with self._lock:
            self._listen(("127.0.0.1", port), endpoint)

    def _serve(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll(_TEMPORARY_SECONDS):
                try:
                    if descriptor == self._server.fileno():
                        in_background(self._answer, *self._server.recvfrom(1500))
                    elif entry := self._by_descriptor.get(descriptor):
                        listener, endpoint = entry
                        in_background(self._stream.forward, listener.accept()[0], f"tunnel {endpoint}")
                except (OSError, RuntimeError):  # the box is out of descriptors or threads, for now
                    time.sleep(0.01)
            with self._lock:
                for local, deadline in list(self._deadlines.items()):
                    if deadline < time.monotonic():
                        self._close(local)

    def _answer(self, packet: bytes, client: tuple[str, int]) -> None:
        with contextlib.suppress(ValueError, OSError):
            question = DnsQuestion(packet)
            if question.name.endswith(".arpa") or not question.name:
                address = None
            elif question.name == "localhost" or question.name.endswith(".localhost") or question.kind != _TYPE_A:
                address = "127.0.0.1"  # a question of another type gets an answer with no record
            else:
                address = self._resolve(question.name)
            self._server.sendto(question.answer(address), client)

    def _resolve(self, name: str) -> str | None:
        """Ask the gateway which ports of `name` are allowed, and listen on them. Return None if there are none."""
        with contextlib.closing(self._stream.open(f"lookup {name}")) as channel:
            reply = b"".join(iter(channel.read, b""))
        ports = json.loads(reply or "[]")[:MAX_PORTS]
        if not ports:
            return None
        with self._lock:
            address = self._assign_address(name)
            for port in {*ports, *_COMMON_PORTS}:
                self._listen((address, port), f"{name}:{port}")
                self._deadlines.pop((address, port), None)
                if port not in ports:
                    self._deadlines[address, port] = time.monotonic() + _TEMPORARY_SECONDS
            for local in list(self._deadlines)[:-_MAX_TEMPORARY]:
                self._close(local)
            # Peers often serve on the same port. If this box's own server has it, a client would reach that instead.
            if name.endswith(_PEER_SUFFIX) and any((address, port) not in self._listeners for port in ports):
                return None
        return address

    def _assign_address(self, name: str) -> str:
        """Return the name's loopback address. Past MAX_NAMES, drop the name that was looked up longest ago."""
        address = self._addresses.pop(name, None) or socket.inet_ntoa(next(self._unused_addresses).to_bytes(4, "big"))
        self._addresses[name] = address
        if len(self._addresses) > MAX_NAMES:
            oldest = self._addresses.pop(next(iter(self._addresses)))
            for local in list(self._listeners):
                if local[0] == oldest:
                    self._close(local)
        return address

    def _listen(self, local: tuple[str, int], endpoint: str) -> None:
        if local in self._listeners:
            return
        listener = socket.socket()
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(local)
            listener.listen(256)
        except OSError:  # one of the guest's own servers has that port on every address
            listener.close()
            return
        listener.setblocking(False)
        self._listeners[local] = listener
        self._by_descriptor[listener.fileno()] = listener, endpoint
        self._poll.register(listener, select.EPOLLIN)

    def _close(self, local: tuple[str, int]) -> None:
        self._deadlines.pop(local, None)
        if listener := self._listeners.pop(local, None):
            del self._by_descriptor[listener.fileno()]
            self._poll.unregister(listener)
            listener.close()
