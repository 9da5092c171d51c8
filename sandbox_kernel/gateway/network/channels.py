"""The channels that a guest has open to the network, and ending those that nobody listens on.

A client that has gone looks just like one that has finished sending and waits for the reply.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from ...aio import Interrupted, run_until
from ...egress.gate import MAX_CONNECTIONS
from ...wire.aio import Channel, Duplex

MAX_LINES = MAX_CONNECTIONS + 24
"""Fewer than the stream's channels, so that the magics still get one."""
QUIET_SECONDS = 60

current: ContextVar[Channel] = ContextVar("current")
"""The channel that is being served."""


class _EgressChannel:
    def __init__(self, channel: Channel) -> None:
        self.has_ended = False
        self.last_heard = time.monotonic()
        self.unwanted, self.gone = asyncio.Event(), asyncio.Event()
        self._channel = channel
        self.end, self.close, self.abort = channel.end, channel.close, channel.abort

    async def read(self) -> bytes:
        self.last_heard = time.monotonic()
        return await self._channel.read()

    async def write(self, data: bytes) -> None:
        await self._channel.write(data)
        self.last_heard = time.monotonic()

    async def abandoned(self) -> None:
        await self._channel.ended()
        self.has_ended, self.last_heard = True, time.monotonic()
        while not self.unwanted.is_set() and (left := self.last_heard + QUIET_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.unwanted.wait(), left)


class EgressChannels:
    def __init__(self) -> None:
        self._open: set[_EgressChannel] = set()

    async def serve(self, channel: Channel, work: Callable[[Duplex], Awaitable[None]]) -> bool:
        """False if there is no room for it."""
        ended = (line for line in self._open if line.has_ended and not line.unwanted.is_set())
        if len(self._open) >= MAX_CONNECTIONS and (
            quietest := min(ended, key=lambda line: line.last_heard, default=None)
        ):
            quietest.unwanted.set()
            await quietest.gone.wait()
        if len(self._open) >= MAX_LINES:
            return False
        self._open.add(line := _EgressChannel(channel))
        current.set(channel)
        try:
            with contextlib.suppress(Interrupted):
                await run_until(work(line), line.abandoned())
        finally:
            self._open.discard(line)
            line.gone.set()
        return True
