"""What a caller sends while its call is under way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from ..api.messages import Event
from ..api.operation import MAX_REQUEST_BYTES
from ..wire import records
from ..wire.http import Peer

_PULSE = 1


class Input:
    def __init__(self, peer: Peer, emit: Callable[[Event], Awaitable[None]]) -> None:
        self.is_open = False
        self._peer, self._emit = peer, emit
        self._records: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue(4)

    async def records(self) -> AsyncIterator[tuple[int, bytes]]:
        """Up to the caller's own end of input. One who hangs up sooner cancels the call instead."""
        self.is_open = True
        await self._emit(Event(ready=True))
        while (record := await self._records.get())[1]:
            yield record

    async def until_hang_up(self) -> None:
        """Unless it is input, what arrives meanwhile is kept for the next request."""
        held = bytearray()
        with contextlib.suppress(OSError):
            while data := await self._peer.duplex.read():
                if not self.is_open:
                    self._peer.state.receive_data(data)
                held += data
                while self.is_open and len(held) >= records.HEADER.size:
                    kind, size = records.HEADER.unpack_from(held)
                    if len(held) < (end := records.HEADER.size + size):
                        break
                    await self._put((kind, bytes(held[records.HEADER.size : end])))
                    del held[:end]
                if len(held) > MAX_REQUEST_BYTES:
                    return

    async def _put(self, record: tuple[int, bytes]) -> None:
        """A hang-up lies behind all the input that waits, so meanwhile only an empty event that fails can show it."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PULSE):
                    return await self._records.put(record)
            await self._emit(Event())
