"""The little of DNS (RFC 1035) that a stub needs: reading one question, and answering it."""

from __future__ import annotations

import socket
import struct

ADDRESS = 1
_HEAD = struct.Struct(">HHHHHH")
_NO_SUCH_NAME = 3


class Question:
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
