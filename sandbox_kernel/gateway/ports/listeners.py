"""The sockets on which browsers' connections to previews arrive. They are open only while there is a preview."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from ...aio import TaskSet
from ...api.ports import PREVIEW_SOCKET, PreviewHandoff
from ...wire.aio import Duplex, SocketDuplex

MAX_CONNECTIONS = 4096

Serve = Callable[[Duplex, PreviewHandoff], Awaitable[None]]


class PreviewListeners:
    """A Unix socket for connections that Jupyter hands over, and a loopback port for callers with no Jupyter."""

    def __init__(self, folder: Path, serve: Serve) -> None:
        self._path = folder / PREVIEW_SOCKET
        self._serve = serve
        self._tasks = TaskSet()
        self._listeners: list[socket.socket] = []
        self._is_unix_open = False
        self._port = 0

    def open_for_jupyter(self) -> None:
        if not self._is_unix_open:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(self._path))
            listener.listen(1024)
            self._is_unix_open = True
            self._watch(listener)

    def restore(self) -> None:
        """Listen for Jupyter again if the socket's file has been removed."""
        if self._is_unix_open and not self._path.exists():
            self._is_unix_open = False
            self.open_for_jupyter()

    def loopback_port(self) -> int:
        """Return the loopback port, and start listening on it if that is not yet done."""
        if not self._port:
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._port = listener.getsockname()[1]
            self._watch(listener)
            # Browsers try IPv6 first, so that address must not be left for another user to take.
            with contextlib.suppress(OSError):
                self._watch(socket.create_server(("::1", self._port), family=socket.AF_INET6, backlog=1024))
        return self._port

    def close(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        self._listeners.clear()
        self._path.unlink(missing_ok=True)
        self._is_unix_open = False
        self._port = 0

    def _watch(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            if len(self._tasks) < MAX_CONNECTIONS:
                self._tasks.spawn(self._handle(connection))
            else:
                connection.close()

    async def _handle(self, connection: socket.socket) -> None:
        is_unix = connection.family == socket.AF_UNIX
        if not is_unix:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                handoff = PreviewHandoff()
                if is_unix:
                    handoff = msgspec.json.decode(await reader.readline(), type=PreviewHandoff)
                await self._serve(SocketDuplex(reader, writer), handoff)
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        finally:
            writer.close()
