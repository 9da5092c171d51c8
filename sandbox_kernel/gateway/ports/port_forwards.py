"""Ports of the host's loopback that lead to ports of a sandbox."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable

from ...aio import TaskSet
from ...api.ports import ExposedPort
from ...errors import SandboxError, destroyed
from ...policy.browser import SNIFFED, ClientKind, classify_client, could_be_a_page
from ...wire.aio import Duplex, PrefixedStream, SocketDuplex, copy_stream
from ..network.ingress import Ingress

_PATIENCE = 0.5
"""For the rest of a first word. A browser writes its request in one piece."""
_LINGER = 1
_REFUSAL = """\
This port leads straight into a sandbox, so it does not serve browsers: the page would be given your Jupyter login.

To see it, make a preview:

    jupyter sandbox preview {name} {port}

If this is not a browser, send no Sec-Fetch-Site or Sec-Fetch-Dest, a User-Agent that does not begin with Mozilla/,
and at most 64 KiB of headers.
"""


class _Browser(Exception):
    pass


async def forward_tcp(visitor: Duplex, server: Duplex, name: str, port: int) -> None:
    """Until both have ended, or the visitor has gone. `name` is the sandbox's."""
    cleared = asyncio.Event()

    async def inward() -> None:
        opening = await _opening(visitor)
        cleared.set()
        with contextlib.suppress(BrokenPipeError):  # what the server said before it closed is still to be read
            await copy_stream(PrefixedStream(visitor, opening), server)

    async def outward() -> None:
        greeting = b""
        while data := await server.read():
            if not cleared.is_set():
                greeting += data[: SNIFFED - len(greeting)]
                if could_be_a_page(greeting):
                    await cleared.wait()
            await visitor.write(data)
        visitor.end()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(inward())
            group.create_task(outward())
    except* _Browser:
        server.close()
        await _refuse(visitor, _REFUSAL.format(name=name, port=port).encode())
    except* OSError:
        pass


async def _opening(visitor: Duplex) -> bytes:
    opening = await visitor.read()
    while opening and (verdict := classify_client(opening)) is not ClientKind.OTHER:
        if verdict is ClientKind.BROWSER:
            raise _Browser
        try:
            async with asyncio.timeout(_PATIENCE if verdict is ClientKind.TOO_SHORT else None):
                more = await visitor.read()
        except TimeoutError:
            break
        if not more:  # a request that is cut short may have lost its signs, and kept its cookies
            return opening if verdict is ClientKind.TOO_SHORT else b""
        opening += more
    return opening


async def _refuse(visitor: Duplex, text: bytes) -> None:
    head = (
        f"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: {len(text)}\r\n"
        "X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    with contextlib.suppress(OSError, RuntimeError):  # the latter if the server's end was passed on already
        async with asyncio.timeout(_LINGER):
            await visitor.write(head.encode() + text)
            visitor.end()
            while await visitor.read():  # to close with a body unread would reset the connection, and lose the page
                pass


MAX_EXPOSED = 64
_ADDRESS = "127.0.0.1"
_PAUSE = 0.1


class _Door:
    def __init__(self, port: int, listener: socket.socket) -> None:
        self.port, self.listener, self.host_port = port, listener, listener.getsockname()[1]
        self.open = self.total = 0
        self.tasks = TaskSet()

    def described(self) -> ExposedPort:
        return ExposedPort(port=self.port, host_port=self.host_port, open=self.open, total=self.total)

    async def close(self) -> None:
        try:
            await self.tasks.cancel()
        finally:
            self.listener.close()


class PortForwards:
    """One sandbox's. They lead to whichever box it has."""

    def __init__(self, name: str, inlet: Ingress, on_use: Callable[[], None]) -> None:
        self._name, self._inlet, self._on_use = name, inlet, on_use
        self._doors: dict[int, _Door] = {}
        self._is_ended = False

    def described(self) -> list[ExposedPort]:
        return [self._doors[port].described() for port in sorted(self._doors)]

    def add(self, port: int, host_port: int | None) -> tuple[ExposedPort, bool]:
        """Also returns whether it is new."""
        self._inlet.check(port)
        if self._is_ended:
            raise destroyed()
        if door := self._doors.get(port):
            if host_port not in (None, door.host_port):
                message = f"Port {port} is exposed already, at {_ADDRESS}:{door.host_port}."
                raise SandboxError("in_use", message, "Use that, or `unexpose` it first.")
            return door.described(), False
        if len(self._doors) >= MAX_EXPOSED:
            raise SandboxError("too_many", f"A sandbox may have {MAX_EXPOSED} exposed ports.", "`unexpose` some first.")
        door = self._doors[port] = _Door(port, _listen(host_port or 0))
        door.tasks.spawn(self._accept(door))
        return door.described(), True

    async def remove(self, port: int) -> ExposedPort:
        """Returns it as it last stood."""
        if not (door := self._doors.pop(port, None)):
            hint = f"The exposed ports are: {', '.join(map(str, sorted(self._doors))) or 'none'}."
            raise SandboxError("no_such_port", f"Port {port} of the sandbox is not exposed.", hint)
        last = door.described()
        await door.close()
        return last

    async def end(self) -> None:
        self._is_ended, doors, self._doors = True, self._doors, {}
        await asyncio.gather(*(door.close() for door in doors.values()))

    async def _accept(self, door: _Door) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(door.listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(_PAUSE)
            else:
                door.tasks.spawn(self._serve(door, connection))
                await asyncio.sleep(0)  # a flood must not keep the loop

    async def _serve(self, door: _Door, connection: socket.socket) -> None:
        with contextlib.suppress(SandboxError, OSError), contextlib.ExitStack() as stack:
            stack.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server = stack.enter_context(contextlib.closing(await self._inlet.dial(door.port)))
            reader, writer = await asyncio.open_connection(sock=connection)
            stack.pop_all()
            door.open, door.total = door.open + 1, door.total + 1
            self._on_use()
            try:
                await forward_tcp(SocketDuplex(reader, writer), server, self._name, door.port)
                writer.close()
                await writer.wait_closed()
            finally:
                door.open -= 1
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
