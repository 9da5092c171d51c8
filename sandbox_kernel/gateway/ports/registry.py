"""A gateway's previews, and the sockets on which browsers reach them. Those are open only while there is a preview."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ...aio import TaskSet
from ...api.ports import PREVIEW_SOCKET, PreviewHandoff
from ...errors import SandboxError
from ...policy.access import Principal, Role
from ...policy.browser import content_sources
from ...policy.previews import new_key
from ...wire.aio import SocketDuplex
from ..network.network import Network
from ..sandbox.sandbox import Sandbox
from .preview import ActivePreview
from .proxy import serve

log = logging.getLogger(__name__)

MAX_PREVIEWS = 32
"""The limit for each sandbox."""
MAX_CONNECTIONS = 4096


def refusal_unless_user(sandbox: Sandbox) -> SandboxError | None:
    """Return an error if only the user may open a preview of this sandbox.

    A page can leak data in ways that no policy covers, so this applies wherever framed outputs are refused.
    """
    if sandbox.feature(Network).gate.policy.locked:
        why = "its network is locked"
    elif sandbox.settings.profile.outputs == "strict":
        why = 'its profile has outputs = "strict"'
    else:
        return None
    hint = f"Run `jupyter sandbox preview {sandbox.identity.name} PORT` in a terminal, or use Jupyter's Sandbox panel."
    return SandboxError("forbidden", f"Only the user may open a preview of this sandbox, because {why}.", hint)


class PreviewRegistry:
    """All the open previews of one gateway."""

    def __init__(self, folder: Path) -> None:
        self._by_key: dict[str, ActivePreview] = {}
        self.listeners = PreviewListeners(folder, self._by_key)

    def of(self, sandbox: Sandbox) -> list[ActivePreview]:
        """Return a sandbox's previews, in the order of their ports."""
        own = (preview for preview in self._by_key.values() if preview.sandbox is sandbox)
        return sorted(own, key=lambda preview: (preview.port, preview.public))

    def open(self, sandbox: Sandbox, port: int, public: bool, by: Principal, seconds: float | None) -> ActivePreview:
        """Open a preview, or return the existing one. Only the user, or whoever opened it, can change its lifetime."""
        own = self.of(sandbox)
        preview = next((preview for preview in own if (preview.port, preview.public) == (port, public)), None)
        if preview is None:
            if len(own) >= MAX_PREVIEWS:
                raise SandboxError("too_many", f"A sandbox may have {MAX_PREVIEWS} previews.", "Unpreview one first.")
            self.listeners.open_for_jupyter()
            preview = ActivePreview(sandbox, port, public, by)
            self._by_key[preview.key] = preview
            log.debug("Opened a preview of port %d for %s, public: %s", port, by.label, public)
            sandbox.record("previewed", by=by.label, port=port, public=public, removed=False)
        if by.role is Role.USER:
            preview.by = by
        if seconds and by == preview.by:
            if preview.timer:
                preview.timer.cancel()
            preview.expires = time.time() + seconds
            preview.timer = asyncio.get_running_loop().call_later(seconds, self.end, preview)
        return preview

    def end(self, preview: ActivePreview, by: Principal | None = None) -> int:
        """End a preview, and return how many connections that cut."""
        log.debug("Ending the preview %s of port %d", preview.id, preview.port)
        del self._by_key[preview.key]
        if preview.timer:
            preview.timer.cancel()
        if not self._by_key:
            self.listeners.close()
        preview.sandbox.record("previewed", by=by and by.label, port=preview.port, public=preview.public, removed=True)
        return preview.cut()

    def enforce(self) -> None:
        """Apply the sandboxes' current rules to their previews.

        An open page keeps the content security policy that it was loaded with. So when the rules become narrower, its
        connections are cut.
        """
        for preview in list(self._by_key.values()):
            policy = preview.sandbox.feature(Network).gate.policy
            is_by_user = preview.by.role is Role.USER
            is_newly_locked = policy.locked and not preview.was_locked
            if is_newly_locked or (not is_by_user and refusal_unless_user(preview.sandbox)):
                self.end(preview)
                continue
            earlier = preview.sources
            preview.sources = content_sources(policy)
            if not set(earlier) <= set(preview.sources):
                log.debug("Cutting the connections of the preview %s, because its rules are narrower", preview.id)
                preview.cut()
                if not is_by_user:  # the user's keeps its key, since the user may have shared the URL
                    del self._by_key[preview.key]
                    preview.key = new_key(preview.sandbox.identity.gateway)
                    self._by_key[preview.key] = preview


class PreviewListeners:
    """A Unix socket for connections that Jupyter hands over, and a loopback port for callers with no Jupyter."""

    def __init__(self, folder: Path, by_key: Mapping[str, ActivePreview]) -> None:
        self._path = folder / PREVIEW_SOCKET
        self._by_key = by_key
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
                await serve(self._by_key, SocketDuplex(reader, writer), handoff)
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        finally:
            writer.close()
