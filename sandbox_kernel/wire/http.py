"""HTTP/1.1 on any duplex, by h11. The gateway's API and its proxy both use it."""

from __future__ import annotations

from typing import Any

import h11

from .aio import Duplex

MAX_HEAD_BYTES = 64 * 1024


class HttpPeer:
    def __init__(self, duplex: Duplex, *, server: bool) -> None:
        self.duplex = duplex
        self.state = h11.Connection(h11.SERVER if server else h11.CLIENT, MAX_HEAD_BYTES)

    async def receive(self) -> Any:
        """The next h11 event. Raises h11.RemoteProtocolError."""
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.duplex.read())
        return event

    async def body(self, limit: int) -> bytes | None:
        """None once it is over the limit."""
        body = bytearray()
        while isinstance(event := await self.receive(), h11.Data):
            body += event.data
            if len(body) > limit:
                return None
        return bytes(body)

    async def send(self, *events: h11.Event) -> None:
        await self.duplex.write(b"".join(self.state.send(event) or b"" for event in events))

    def next_cycle(self) -> bool:
        """Get ready for another request, if the connection can take one."""
        if self.state.our_state is not h11.DONE or self.state.their_state is not h11.DONE:
            return False
        self.state.start_next_cycle()
        return True


Headers = list[tuple[bytes, bytes]]


FRAMING_HEADERS = {b"content-length", b"transfer-encoding"}

WEBSOCKET_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


ResponseHead = h11.Response | h11.InformationalResponse


def header(message: h11.Request | ResponseHead, name: bytes) -> bytes:
    return b",".join(value for key, value in message.headers if key == name).lower()
