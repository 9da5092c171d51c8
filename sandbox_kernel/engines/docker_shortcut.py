"""A socket that carries a container's stream in the place of Docker's attach, which costs two more copies each way.

It is mounted into the container. The agent connects before it says on its stdout that it is ready, so by then there
is a connection or there never will be. Only that one is taken, and the socket closes before the guest's code runs.
"""

import asyncio
import socket
from pathlib import Path

from ..wire import records
from ..wire.mux import WINDOW
from .base import Mount


class Shortcut:
    def __init__(self, path: Path) -> None:
        """Raises OSError. `path` is in a private folder."""
        self.mount = Mount(str(path), records.SHORTCUT)
        self._path = path
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.setblocking(False)
            self._listener.bind(str(path))
            path.chmod(0o666)  # root's guest has an id of its own
            self._listener.listen(1)
        except OSError:
            self.close()
            raise

    async def take(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """None if the agent could not connect, as under SELinux. It has then kept its stdin and stdout."""
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return None
        finally:
            self.close()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
        return await asyncio.open_connection(sock=connection)

    def close(self) -> None:
        self._listener.close()
        self._path.unlink(missing_ok=True)
