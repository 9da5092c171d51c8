"""A guest's outgoing connections: the channels that it has open, and the route by which they leave.

A client that has gone looks just like one that has finished sending and waits for the reply. So a half-closed channel
is closed only after it has been quiet for a while, or when its place is needed.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from ...aio import Interrupted, run_until, wait_at_most
from ...egress.dialer import Blocked, Dialer, DialResult, Unreachable
from ...egress.gate import MAX_CONNECTIONS
from ...engines.base import RemoteBox
from ...policy.hosts import Endpoint, parse_endpoint
from ...policy.network import Denial, NetworkPolicy
from ...text import printable
from ...wire.aio import Channel, Duplex

log = logging.getLogger(__name__)

_MAX_CHANNELS = MAX_CONNECTIONS + 24
"""This is below the stream's limit on channels, so that the magics can still open one."""
QUIET_SECONDS = 60

current: ContextVar[Channel] = ContextVar("current")
"""The channel that the current task serves."""


class _EgressChannel:
    """A channel that records when it was last used."""

    def __init__(self, channel: Channel) -> None:
        self.is_half_closed = False
        self.last_active = time.monotonic()
        self.evicted = asyncio.Event()
        self.closed = asyncio.Event()
        self.end = channel.end
        self.close = channel.close
        self.abort = channel.abort
        self._channel = channel

    async def read(self) -> bytes:
        self.last_active = time.monotonic()
        return await self._channel.read()

    async def write(self, data: bytes) -> None:
        await self._channel.write(data)
        self.last_active = time.monotonic()

    async def wait_until_abandoned(self) -> None:
        await self._channel.ended()
        self.is_half_closed = True
        self.last_active = time.monotonic()
        while not self.evicted.is_set() and (left := self.last_active + QUIET_SECONDS - time.monotonic()) > 0:
            await wait_at_most(left, self.evicted.wait())


class EgressChannels:
    """The open channels of one guest."""

    def __init__(self) -> None:
        self._open: set[_EgressChannel] = set()

    async def serve(self, channel: Channel, work: Callable[[Duplex], Awaitable[None]]) -> bool:
        """Run `work` on a channel until it ends or its client has gone. Return False if too many channels are open."""
        if len(self._open) >= MAX_CONNECTIONS:
            await self._evict_quietest()
        if len(self._open) >= _MAX_CHANNELS:
            return False
        tracked = _EgressChannel(channel)
        self._open.add(tracked)
        current.set(channel)
        try:
            with contextlib.suppress(Interrupted):
                await run_until(work(tracked), tracked.wait_until_abandoned())
        finally:
            self._open.discard(tracked)
            tracked.closed.set()
        return True

    async def _evict_quietest(self) -> None:
        candidates = [each for each in self._open if each.is_half_closed and not each.evicted.is_set()]
        if candidates:
            log.debug("Closing a half-closed connection to make room for another")
            quietest = min(candidates, key=lambda each: each.last_active)
            quietest.evicted.set()
            await quietest.closed.wait()


class EgressRoute(Dialer):
    """Dials from this machine, or through the shared gateway that runs `box` if `is_remote` is set.

    A shared gateway checks each connection again by its own rules, and adds the administrator's secrets.
    """

    is_remote = False
    box: RemoteBox | None = None

    async def dial(self, endpoint: Endpoint, policy: NetworkPolicy, for_http: bool = False) -> DialResult:
        if not self.is_remote:
            return await super().dial(endpoint, policy, for_http)
        if denial := policy.check_name(endpoint):
            raise Blocked(denial)
        try:
            if self.box is None:
                raise ConnectionResetError
            channel, answer = await self.box.dial(endpoint)
        except OSError:
            raise Unreachable(f"{endpoint} could not be reached: the shared gateway did not answer") from None
        if answer.blocked:
            channel.close()
            why = answer.blocked
            raise Blocked(Denial(printable(why.reason, 40), printable(why.message), printable(why.hint)))
        if answer.unreachable:
            channel.close()
            raise Unreachable(printable(answer.unreachable))
        return DialResult(channel, parse_endpoint(answer.address) if answer.address else None)
