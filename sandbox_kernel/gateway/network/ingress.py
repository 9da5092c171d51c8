"""The way into a sandbox: for those that are linked to it, for previews and for exposed ports."""

import asyncio
import time
from collections.abc import Collection

from ...egress.dialer import Unreachable
from ...egress.gate import MAX_CONNECTIONS
from ...errors import SandboxError
from ...policy.hosts import Endpoint
from ...wire import records
from ...wire.aio import Channel, Duplex
from ..box.connection import AgentConnection

_PATIENCE = 3
"""For a server that has only just been started."""
_MOST_PATIENCE = 20


class _IngressChannel:
    def __init__(self, channel: Channel, visits: set[object]) -> None:
        self.read, self.write, self.end = channel.read, channel.write, channel.end
        self._channel, self._visits = channel, visits

    def close(self) -> None:
        self._visits.discard(self)
        self._channel.close()

    abort = close


class Ingress:
    """It leads to whichever box the sandbox has, and starts none: a server would not come back with it."""

    def __init__(self) -> None:
        self.link: AgentConnection | None = None
        self.tunnels: Collection[int] = ()
        """Ports of its loopback that lead out to mirrors."""
        self._visits: set[object] = set()
        self._last_visit = 0.0

    def was_used_since(self, moment: float) -> bool:
        """Say whether a connection into the sandbox is open, or one has been made since then."""
        return bool(self._visits) or self._last_visit > moment

    def is_a_way_out(self, port: int) -> bool:
        """Through such a port, the visitor would get this sandbox's network."""
        return port == records.PROXY_PORT or port in self.tunnels

    async def connect(self, endpoint: Endpoint) -> Duplex:
        if self.is_a_way_out(endpoint.port):
            raise Unreachable(f"{endpoint} is that sandbox's own way out, which no link leads to")
        if not (self.link and self.link.alive):
            raise Unreachable(f"{endpoint} could not be reached: that sandbox is not running")
        if len(self._visits) >= MAX_CONNECTIONS:
            raise Unreachable(f"{endpoint} could not be reached: {MAX_CONNECTIONS} connections lead there already")
        try:
            return await self._visit(self.link, endpoint.port, _PATIENCE, waits=True)
        except TimeoutError:
            raise Unreachable(f"{endpoint} could not be reached: nothing listens on 127.0.0.1 there") from None
        except SandboxError:
            raise Unreachable(f"{endpoint} could not be reached: that sandbox did not take the connection") from None

    def check(self, port: int) -> None:
        if self.is_a_way_out(port):
            message = f"Port {port} is the sandbox's own way out to the network."
            raise SandboxError("bad_port", message, "Give one that `ports` lists.")

    async def dial(self, port: int) -> Duplex:
        """For a visitor from outside, who is told at once if nothing listens."""
        self.check(port)
        if not (self.link and self.link.alive):
            raise SandboxError("port_closed", "The sandbox is not running.", "Start its server again.")
        if len(self._visits) >= MAX_CONNECTIONS:
            message = f"{MAX_CONNECTIONS} connections lead into the sandbox already."
            raise SandboxError("sandbox_busy", message, "Close some first.")
        try:
            return await self._visit(self.link, port, _MOST_PATIENCE, waits=False)
        except TimeoutError:
            raise SandboxError("sandbox_busy", f"Port {port} did not take the connection.", "Try again.") from None
        except SandboxError as error:
            if error.reason != "guest_error":
                raise
            hint = f"Start a server on localhost:{port} there. `ports` lists those that listen."
            raise SandboxError("port_closed", f"Nothing listens on port {port} in the sandbox.", hint) from None

    async def _visit(self, link: AgentConnection, port: int, patience: float, waits: bool) -> _IngressChannel:
        """It counts against the limit while it connects, too."""
        self._visits.add(place := object())
        try:
            async with asyncio.timeout(patience):
                visit = _IngressChannel(await link.connect(port, waits), self._visits)
        finally:
            self._visits.discard(place)
        self._visits.add(visit)
        self._last_visit = time.time()
        return visit
