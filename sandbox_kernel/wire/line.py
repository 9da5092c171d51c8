"""Channels on a socket, between a user's gateway and a shared one."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable

from .aio import Channel
from .mux import Mux, ProtocolError

_MAX_UNREAD = 128 << 20
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_caller: bool) -> None:
        self._reader, self._writer = reader, writer
        self._mux = Mux(self._send, gateway=is_caller)
        self._is_closed = False

    def open(self, label: str) -> Channel:
        if self._is_closed:
            raise BrokenPipeError("the line is closed")
        return Channel(self._mux, self._mux.open(label.encode()), self._writer.drain)

    async def run(self, accept: Callable[[Channel, str], object]) -> None:
        """Until the other end hangs up, breaks the rules, or stops reading."""
        try:
            with contextlib.suppress(OSError, ProtocolError):
                while data := await self._reader.read(256 * 1024):
                    for state, label in self._mux.receive(data):
                        accept(Channel(self._mux, state, self._writer.drain), label.decode(errors="replace"))
                    if self._writer.transport.get_write_buffer_size() > _MAX_UNREAD:
                        break
                    await asyncio.sleep(0)  # a read that finds data waiting does not yield
        finally:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._mux.abort()
        self._writer.close()

    def _send(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame)


def keep_alive(writer: asyncio.StreamWriter) -> None:
    """So that a peer whose machine has gone is noticed within two minutes, and no router forgets a quiet one."""
    with contextlib.suppress(OSError, AttributeError):
        inner = writer.get_extra_info("socket")
        inner.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            inner.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
