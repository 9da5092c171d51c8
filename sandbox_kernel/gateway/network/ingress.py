"""Connections into a sandbox: from peer links, previews and forwarded ports."""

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

_PEER_CONNECT_SECONDS = 3
"""How long a peer waits for a server that has only just been started."""
_CONNECT_SECONDS = 20


class _IngressChannel:
    """A channel that leaves the set of open ones when it is closed."""

    def __init__(self, channel: Channel, open_channels: set[object]) -> None:
        self.read = channel.read
        self.write = channel.write
        self.end = channel.end
        self._channel = channel
        self._open = open_channels

    def close(self) -> None:
        self._open.discard(self)
        self._channel.close()

    abort = close


class Ingress:
    """Connects to ports in the sandbox's current box. It never starts a box, since a new box would have no server."""

    def __init__(self) -> None:
        self.connection: AgentConnection | None = None
        self.tunnels: Collection[int] = ()
        """The ports on the guest's loopback that lead out to mirrors."""
        self._open: set[object] = set()
        self._last_opened = 0.0

    def was_used_since(self, moment: float) -> bool:
        """Return True if a connection into the sandbox is open, or has been made since that time."""
        return bool(self._open) or self._last_opened > moment

    def is_egress_port(self, port: int) -> bool:
        """Return True for the port of the proxy or a tunnel. A client of that would get this sandbox's network."""
        return port == records.PROXY_PORT or port in self.tunnels

    async def connect(self, endpoint: Endpoint) -> Duplex:
        """Connect for a peer link, and wait briefly for a server to listen. Raise Unreachable."""
        if self.is_egress_port(endpoint.port):
            raise Unreachable(f"{endpoint} is that sandbox's own way out, which no peer link may reach")
        if not (self.connection and self.connection.alive):
            raise Unreachable(f"{endpoint} could not be reached: that sandbox is not running")
        if len(self._open) >= MAX_CONNECTIONS:
            raise Unreachable(f"{endpoint} could not be reached: {MAX_CONNECTIONS} connections lead there already")
        try:
            return await self._open_channel(self.connection, endpoint.port, _PEER_CONNECT_SECONDS, waits=True)
        except TimeoutError:
            raise Unreachable(f"{endpoint} could not be reached: nothing listens on 127.0.0.1 there") from None
        except SandboxError:
            raise Unreachable(f"{endpoint} could not be reached: that sandbox did not take the connection") from None

    def check(self, port: int) -> None:
        """Raise SandboxError for a port that may not be reached from outside."""
        if self.is_egress_port(port):
            message = f"Port {port} is the sandbox's own way out to the network."
            raise SandboxError("bad_port", message, "Give one that `ports` lists.")

    async def dial(self, port: int) -> Duplex:
        """Connect for a preview or a forwarded port. Raise SandboxError at once if nothing listens."""
        self.check(port)
        if not (self.connection and self.connection.alive):
            raise SandboxError("port_closed", "The sandbox is not running.", "Start its server again.")
        if len(self._open) >= MAX_CONNECTIONS:
            message = f"{MAX_CONNECTIONS} connections lead into the sandbox already."
            raise SandboxError("sandbox_busy", message, "Close some first.")
        try:
            return await self._open_channel(self.connection, port, _CONNECT_SECONDS, waits=False)
        except TimeoutError:
            raise SandboxError("sandbox_busy", f"Port {port} did not take the connection.", "Try again.") from None
        except SandboxError as error:
            if error.reason != "guest_error":
                raise
            hint = f"Start a server on localhost:{port} there. `ports` lists those that listen."
            raise SandboxError("port_closed", f"Nothing listens on port {port} in the sandbox.", hint) from None

    async def _open_channel(
        self, connection: AgentConnection, port: int, seconds: float, waits: bool
    ) -> _IngressChannel:
        reservation = object()  # so that the channel counts against the limit while it connects
        self._open.add(reservation)
        try:
            async with asyncio.timeout(seconds):
                channel = _IngressChannel(await connection.connect(port, waits), self._open)
        finally:
            self._open.discard(reservation)
        self._open.add(channel)
        self._last_opened = time.time()
        return channel
