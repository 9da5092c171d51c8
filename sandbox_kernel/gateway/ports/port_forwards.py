"""Forwards ports on the host's loopback to ports of a sandbox.

Browsers are refused. Cookies ignore the port, so a page served here would be given the user's Jupyter login.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable

from ...aio import TaskSet
from ...api.ports import ExposedPort
from ...errors import SandboxError, destroyed
from ...policy.browser import SNIFFED, ClientKind, classify_client, could_be_a_page
from ...wire.aio import Duplex, PrefixedStream, SocketDuplex, copy_stream
from ...wire.http import encode_response
from ..network.ingress import Ingress
from ..sandbox.feature import Feature

log = logging.getLogger(__name__)

MAX_EXPOSED = 64
_ADDRESS = "127.0.0.1"
_ACCEPT_RETRY_SECONDS = 0.1

_FIRST_WORD_TIMEOUT = 0.5
"""Seconds to wait for the rest of what may be an HTTP method. A browser sends its request in one piece."""
_LINGER_SECONDS = 1
_REFUSAL = """\
This port leads straight into a sandbox, so it does not serve browsers: the page would be given your Jupyter login.

To see it, make a preview:

    jupyter sandbox preview {name} {port}

If this is not a browser, send no Sec-Fetch-Site or Sec-Fetch-Dest, a User-Agent that does not begin with Mozilla/,
and at most 64 KiB of headers.
"""


class _BrowserDetected(Exception):
    pass


async def forward_tcp(client: Duplex, server: Duplex, name: str, port: int) -> None:
    """Copy bytes both ways until both sides have ended or one breaks. A browser gets a 403 reply instead.

    `name` and `port` identify the sandbox and its port in that reply. The caller closes both streams.
    """
    is_not_browser = asyncio.Event()

    async def inward() -> None:
        opening = await _read_opening(client)
        is_not_browser.set()
        with contextlib.suppress(BrokenPipeError):  # what the server sent before it closed must still be read
            await copy_stream(PrefixedStream(client, opening), server)

    async def outward() -> None:
        greeting = b""
        while data := await server.read():
            if not is_not_browser.is_set():
                greeting += data[: SNIFFED - len(greeting)]
                if could_be_a_page(greeting):
                    await is_not_browser.wait()
            await client.write(data)
        client.end()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(inward())
            group.create_task(outward())
    except* _BrowserDetected:
        server.close()
        await _refuse(client, _REFUSAL.format(name=name, port=port).encode())
    except* OSError:
        pass


async def _read_opening(client: Duplex) -> bytes:
    """Read until it is clear that the client is not a browser, and return the bytes. Raise if it is one."""
    opening = await client.read()
    while opening and (verdict := classify_client(opening)) is not ClientKind.OTHER:
        if verdict is ClientKind.BROWSER:
            raise _BrowserDetected
        try:
            async with asyncio.timeout(_FIRST_WORD_TIMEOUT if verdict is ClientKind.TOO_SHORT else None):
                more = await client.read()
        except TimeoutError:
            break
        if not more:  # a truncated request may have its cookies, but not the headers that show a browser
            return opening if verdict is ClientKind.TOO_SHORT else b""
        opening += more
    return opening


async def _refuse(client: Duplex, text: bytes) -> None:
    headers = {
        "Content-Type": "text/plain; charset=utf-8",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
        "Connection": "close",
    }
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError if the server's end was already passed on
        async with asyncio.timeout(_LINGER_SECONDS):
            await client.write(encode_response(403, headers.items(), text))
            client.end()
            while await client.read():  # closing with a body unread would reset the connection, and lose the reply
                pass


class _Forward:
    """One forwarded port, with its listener and its counts of connections."""

    def __init__(self, port: int, listener: socket.socket) -> None:
        self.port = port
        self.listener = listener
        self.host_port = listener.getsockname()[1]
        self.open = 0
        self.total = 0
        self.tasks = TaskSet()

    def described(self) -> ExposedPort:
        return ExposedPort(port=self.port, host_port=self.host_port, open=self.open, total=self.total)

    async def close(self) -> None:
        try:
            await self.tasks.close()
        finally:
            self.listener.close()


class PortForwards(Feature):
    """One sandbox's forwarded ports. They lead to its current box. `on_use` is called for each connection."""

    def __init__(self, name: str, ingress: Ingress, on_use: Callable[[], None]) -> None:
        self._name = name
        self._ingress = ingress
        self._on_use = on_use
        self._forwards: dict[int, _Forward] = {}
        self._is_ended = False

    def described(self) -> list[ExposedPort]:
        return [self._forwards[port].described() for port in sorted(self._forwards)]

    def add(self, port: int, host_port: int | None) -> tuple[ExposedPort, bool]:
        """Forward a port, from `host_port` or else from a free one. Return the forward, and whether it is new."""
        self._ingress.check(port)
        if self._is_ended:
            raise destroyed()
        if forward := self._forwards.get(port):
            if host_port not in (None, forward.host_port):
                message = f"Port {port} is exposed already, at {_ADDRESS}:{forward.host_port}."
                raise SandboxError("in_use", message, "Use that, or `unexpose` it first.")
            return forward.described(), False
        if len(self._forwards) >= MAX_EXPOSED:
            raise SandboxError("too_many", f"A sandbox may have {MAX_EXPOSED} exposed ports.", "`unexpose` some first.")
        forward = _Forward(port, _listen(host_port or 0))
        self._forwards[port] = forward
        log.debug("Forwarding host port %d to port %d", forward.host_port, port)
        forward.tasks.spawn(self._accept(forward))
        return forward.described(), True

    async def remove(self, port: int) -> ExposedPort:
        """Stop forwarding a port, and cut its connections. Return its counts from just before that."""
        if not (forward := self._forwards.pop(port, None)):
            hint = f"The exposed ports are: {', '.join(map(str, sorted(self._forwards))) or 'none'}."
            raise SandboxError("no_such_port", f"Port {port} of the sandbox is not exposed.", hint)
        log.debug("No longer forwarding port %d", port)
        last = forward.described()
        await forward.close()
        return last

    async def before_destroy(self) -> None:
        """Close every forward, and refuse new ones."""
        self._is_ended = True
        forwards = list(self._forwards.values())
        self._forwards.clear()
        await asyncio.gather(*(forward.close() for forward in forwards))

    async def _accept(self, forward: _Forward) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(forward.listener)
            except OSError:  # no file descriptors are free at the moment
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                forward.tasks.spawn(self._serve(forward, connection))
                await asyncio.sleep(0)  # so that a flood of connections cannot block the event loop

    async def _serve(self, forward: _Forward, connection: socket.socket) -> None:
        with contextlib.suppress(SandboxError, OSError), contextlib.ExitStack() as stack:
            stack.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server = stack.enter_context(contextlib.closing(await self._ingress.dial(forward.port)))
            reader, writer = await asyncio.open_connection(sock=connection)
            stack.pop_all()
            forward.open += 1
            forward.total += 1
            self._on_use()
            try:
                await forward_tcp(SocketDuplex(reader, writer), server, self._name, forward.port)
                writer.close()
                await writer.wait_closed()
            finally:
                forward.open -= 1
                server.close()
                writer.transport.abort()


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_ADDRESS, port), backlog=256)
    except OSError as error:
        reason = "permission_denied" if error.errno == errno.EACCES else "in_use"
        message = f"Could not listen on {_ADDRESS}:{port}: {os.strerror(error.errno or 0)}."
        raise SandboxError(reason, message, "Give another `host_port`, from 1024 up, or none for a free one.") from None
    listener.setblocking(False)
    return listener
