"""Where browsers' connections arrive. Nothing listens unless there is a preview."""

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
    def __init__(self, folder: Path, serve: Serve) -> None:
        self._path, self._serve = folder / PREVIEW_SOCKET, serve
        self._tasks = TaskSet()
        self._listeners: list[socket.socket] = []
        self._is_private_open, self._port = False, 0

    def open_for_jupyter(self) -> None:
        if not self._is_private_open:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(self._path))
            listener.listen(1024)
            self._is_private_open = True
            self._watch(listener)

    def restore(self) -> None:
        """Listen for Jupyter again if the socket's file has been removed."""
        if self._is_private_open and not self._path.exists():
            self._is_private_open = False
            self.open_for_jupyter()

    def loopback_port(self) -> int:
        """For callers that have no Jupyter."""
        if not self._port:
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._port = listener.getsockname()[1]
            self._watch(listener)
            with contextlib.suppress(OSError):  # browsers try it first, so it must not be left to another user
                self._watch(socket.create_server(("::1", self._port), family=socket.AF_INET6, backlog=1024))
        return self._port

    def close(self) -> None:
        while self._listeners:
            asyncio.get_running_loop().remove_reader(listener := self._listeners.pop())
            listener.close()
        self._path.unlink(missing_ok=True)
        self._is_private_open, self._port = False, 0

    def _watch(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            if len(self._tasks) < MAX_CONNECTIONS:
                self._tasks.spawn(self._admit(connection))
            else:
                connection.close()

    async def _admit(self, connection: socket.socket) -> None:
        is_private = connection.family == socket.AF_UNIX
        if not is_private:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                arrival = (
                    msgspec.json.decode(await reader.readline(), type=PreviewHandoff)
                    if is_private
                    else PreviewHandoff()
                )
                await self._serve(SocketDuplex(reader, writer), arrival)
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        finally:
            writer.close()
