"""A way out for programs that ignore the proxy: each allowed name gets a loopback address that stands in for it.

Nothing here is trusted. The gateway decides on each connection, as it does for the proxy.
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
from .stream import Stream, in_background, splice

ADDRESS = 1
_HEAD = struct.Struct(">HHHHHH")
_NO_SUCH_NAME = 3


class DnsQuestion:
    def __init__(self, packet: bytes) -> None:
        """Raises ValueError."""
        try:
            self._id, flags, count, *_ = _HEAD.unpack_from(packet)
            labels, at = [], _HEAD.size
            while 0 < packet[at] < 64:
                labels.append(packet[at + 1 : at + 1 + packet[at]].decode("ascii"))
                at += 1 + packet[at]
            self.kind, _ = struct.unpack_from(">HH", packet, at + 1)
        except (IndexError, struct.error):
            raise ValueError("it is cut short") from None
        if flags & 0xF800 or count != 1 or packet[at] or at > _HEAD.size + 255:
            raise ValueError("it is not one plain question")
        self.name = ".".join(labels).lower()
        self._section = packet[_HEAD.size : at + 5]

    def answer(self, address: str | None) -> bytes:
        """No address means no such name. It is not to be cached, since the rules may change."""
        record = b""
        if address and self.kind == ADDRESS:
            record = struct.pack(">HHHIH", 0xC000 | _HEAD.size, ADDRESS, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8580 | (0 if address else _NO_SUCH_NAME)
        return _HEAD.pack(self._id, flags, 1, bool(record), 0, 0) + self._section + record


MAX_NAMES = 128
MAX_PORTS = 32
# Listened on for a moment after a lookup, so that a connection there is refused with a reason.
_LIKELY_PORTS = (22, 80, 443, 1433, 1521, 3306, 5432, 5672, 6379, 9092, 27017)
_MOMENT = 2
_MAX_BRIEF = 100
_FIRST_ADDRESS = 0x7F400001
_LINKED = ".sandbox.internal"


class StubResolver:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        self._poll = select.epoll()
        self._addresses: dict[str, str] = {}
        self._numbers = itertools.count(_FIRST_ADDRESS)
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._by_descriptor: dict[int, tuple[socket.socket, str]] = {}
        self._brief: dict[tuple[str, int], float] = {}
        self._server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        with contextlib.suppress(PermissionError):  # then only the proxy and high ports work
            self._server.bind((records.NAME_SERVER, 53))
        self._poll.register(self._server, select.EPOLLIN)
        in_background(self._serve)

    def tunnel(self, port: int, endpoint: str) -> None:
        with self._lock:
            self._listen(("127.0.0.1", port), endpoint)

    def _serve(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll(_MOMENT):
                try:
                    if descriptor == self._server.fileno():
                        in_background(self._answer, *self._server.recvfrom(1500))
                    else:
                        self._accept(descriptor)
                except (OSError, RuntimeError):  # out of descriptors or threads, for now
                    time.sleep(0.01)
            with self._lock:
                for place in [place for place, until in self._brief.items() if until < time.monotonic()]:
                    self._close(place)

    def _accept(self, descriptor: int) -> None:
        if found := self._by_descriptor.get(descriptor):
            connection, _ = found[0].accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_background(lambda: splice(connection, self._stream.open(f"tunnel {found[1]}")))

    def _answer(self, packet: bytes, client: tuple[str, int]) -> None:
        with contextlib.suppress(ValueError, OSError):
            question = DnsQuestion(packet)
            if question.name.endswith(".arpa") or not question.name:
                address = None
            elif question.name == "localhost" or question.name.endswith(".localhost") or question.kind != ADDRESS:
                address = "127.0.0.1"  # any other kind of question gets an answer with no record
            else:
                address = self._stand_in(question.name)
            self._server.sendto(question.answer(address), client)

    def _stand_in(self, name: str) -> str | None:
        with contextlib.closing(self._stream.open(f"lookup {name}")) as channel:
            ports = json.loads(b"".join(iter(channel.read, b"")) or "[]")[:MAX_PORTS]
        if not ports:
            return None
        with self._lock:
            address = self._addresses.pop(name, None) or socket.inet_ntoa(next(self._numbers).to_bytes(4, "big"))
            self._addresses[name] = address
            if len(self._addresses) > MAX_NAMES:
                oldest = self._addresses.pop(next(iter(self._addresses)))
                for place in [place for place in self._listeners if place[0] == oldest]:
                    self._close(place)
            for port in {*ports, *_LIKELY_PORTS}:
                self._listen((address, port), f"{name}:{port}")
                self._brief.pop((address, port), None)
                if port not in ports:
                    self._brief[address, port] = time.monotonic() + _MOMENT
            for place in list(self._brief)[:-_MAX_BRIEF]:
                self._close(place)
            # Linked sandboxes often serve on one port, and a client must not take its own server for the other's.
            if name.endswith(_LINKED) and any((address, port) not in self._listeners for port in ports):
                return None
        return address

    def _listen(self, place: tuple[str, int], endpoint: str) -> None:
        if place in self._listeners:
            return
        listener = socket.socket()
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(place)
            listener.listen(256)
        except OSError:  # a server of the guest's own has that port on every address
            listener.close()
            return
        listener.setblocking(False)
        self._listeners[place] = listener
        self._by_descriptor[listener.fileno()] = listener, endpoint
        self._poll.register(listener, select.EPOLLIN)

    def _close(self, place: tuple[str, int]) -> None:
        self._brief.pop(place, None)
        if listener := self._listeners.pop(place, None):
            del self._by_descriptor[listener.fileno()]
            self._poll.unregister(listener)
            listener.close()
