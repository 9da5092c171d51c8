"""A gateway's previews, and keeping them within what their sandboxes may do."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec

from ...aio import TaskSet
from ...api.ports import PREVIEW_SOCKET, PreviewHandoff
from ...errors import SandboxError
from ...policy.access import Principal, Role
from ...policy.browser import content_sources
from ...policy.previews import new_key
from ...wire.aio import Duplex, SocketDuplex
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from .preview import ActivePreview
from .proxy import serve

MAX_PREVIEWS = 32
"""For each sandbox."""


def refusal_for_code(sandbox: Sandbox) -> SandboxError | None:
    """A page has ways out that no policy covers, so where frames are ruled out only the user may ask for one."""
    if sandbox.feature(Network).gate.policy.locked:
        why = "its network is locked"
    elif sandbox.settings.profile.outputs == "strict":
        why = 'its profile has outputs = "strict"'
    else:
        return None
    hint = f"Run `jupyter sandbox preview {sandbox.identity.name} PORT` in a terminal, or use Jupyter's Sandbox panel."
    return SandboxError("forbidden", f"Only the user may open a preview of this sandbox, because {why}.", hint)


class PreviewRegistry:
    def __init__(self, folder: Path) -> None:
        self._by_key: dict[str, ActivePreview] = {}
        self.doors = PreviewListeners(folder, partial(serve, self._by_key))

    def of(self, sandbox: Sandbox) -> list[ActivePreview]:
        return sorted((e for e in self._by_key.values() if e.sandbox is sandbox), key=lambda e: (e.port, e.public))

    def open(self, sandbox: Sandbox, port: int, public: bool, by: Principal, seconds: float | None) -> ActivePreview:
        """Asking again gives the same one. Only the user, or whoever opened it, changes its lifetime by that."""
        own = self.of(sandbox)
        entry = next((entry for entry in own if (entry.port, entry.public) == (port, public)), None)
        if entry is None:
            if len(own) >= MAX_PREVIEWS:
                raise SandboxError("too_many", f"A sandbox may have {MAX_PREVIEWS} previews.", "Unpreview one first.")
            self.doors.open_for_jupyter()
            entry = ActivePreview(sandbox, port, public, by)
            self._by_key[entry.key] = entry
            sandbox.record("previewed", by=by.label, port=port, public=public, removed=False)
        if by.role is Role.USER:
            entry.by = by
        if seconds and by == entry.by:
            if entry.timer:
                entry.timer.cancel()
            entry.expires = time.time() + seconds
            entry.timer = asyncio.get_running_loop().call_later(seconds, self.end, entry)
        return entry

    def end(self, entry: ActivePreview, by: Principal | None = None) -> int:
        """Returns how many connections it cut."""
        del self._by_key[entry.key]
        if entry.timer:
            entry.timer.cancel()
        if not self._by_key:
            self.doors.close()
        entry.sandbox.record("previewed", by=by and by.label, port=entry.port, public=entry.public, removed=True)
        return entry.cut()

    def enforce(self) -> None:
        """A page that is open keeps the policy that it came with, so what narrows that must part it from its server."""
        for entry in list(self._by_key.values()):
            policy, is_users = entry.sandbox.feature(Network).gate.policy, entry.by.role is Role.USER
            if policy.locked > entry.was_locked or (not is_users and refusal_for_code(entry.sandbox)):
                self.end(entry)
                continue
            earlier, entry.sources = entry.sources, content_sources(policy)
            if not set(earlier) <= set(entry.sources):
                entry.cut()
                if not is_users:  # the user may have passed theirs on
                    del self._by_key[entry.key]
                    entry.key = new_key(entry.sandbox.identity.gateway)
                    self._by_key[entry.key] = entry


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
