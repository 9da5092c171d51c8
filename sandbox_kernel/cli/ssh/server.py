"""An SSH server for one connection, on standard input and output.

- Whoever started it already has the user's rights, so it asks for no login.
- asyncssh refuses whatever is not granted here, and that must stay so: its own SFTP, scp and forwarding would act on
  the host.
- Each channel is one call to the gateway. Each end waits for the other to keep up, and closing a channel cancels its
  call.
"""

import asyncio
import contextlib
import os
import re
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, Self

import asyncssh

from ...api.commands import EXEC, EXEC_BEST_SHELL, SFTP, SHELL
from ...api.messages import Event
from ...api.operation import Operation, ReplyT
from ...api.paths import RuntimePaths
from ...api.ports import TUNNEL
from ...client import Session, TerminalFilter
from ...errors import SandboxError
from ...text import printable
from ..terminal import NOT_RUN

_MAX_QUEUED = 32
_MAX_TERMINAL_SIZE = 10_000
_LOCALE = re.compile(r"(LANG|LANGUAGE|LC_\w+)\Z")

ALIAS = "jupyter-sandbox"

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PIECE_BYTES = 256 << 10


class _Channel:
    """The base of a channel that is served by one call. asyncssh calls the methods that have no underscore."""

    _channel: Any = None

    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox
        self._task: asyncio.Task[None] | None = None
        self._input: asyncio.Queue[bytes | tuple[int, int]] = asyncio.Queue()
        self._can_write = asyncio.Event()
        self._is_ready = asyncio.Event()

    def connection_made(self, chan: Any) -> None:
        self._channel = chan
        self._can_write.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._input.put_nowait(data)
        if self._input.qsize() >= _MAX_QUEUED:
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._input.put_nowait(b"")
        return True

    def pause_writing(self) -> None:
        self._can_write.clear()

    def resume_writing(self) -> None:
        self._can_write.set()

    async def _call(self, operation: Operation[Any, ReplyT], fields: Mapping[str, object]) -> ReplyT:
        return await self._session.invoke(operation, {**fields, "sandbox": self._sandbox}, self._on_event, self._feed())

    async def _feed(self) -> AsyncIterator[bytes | tuple[int, int]]:
        self._is_ready.set()
        while item := await self._input.get():
            yield item
            if self._input.empty():
                self._channel.resume_reading()

    async def _on_event(self, event: Event) -> None:
        self._is_ready.set()
        await self._can_write.wait()
        with contextlib.suppress(BrokenPipeError):  # the client has closed it, and the call is about to be cancelled
            self._write_event(event)

    def _write_event(self, event: Event) -> None:
        raise NotImplementedError


class CommandChannel(_Channel, asyncssh.SSHServerSession[bytes]):
    """A channel for a command, a shell or SFTP."""

    _terminal_filter: TerminalFilter | None = None

    def pty_requested(self, term_type: str, term_size: tuple[int, int, int, int], term_modes: object) -> bool:
        self._terminal_filter = TerminalFilter()
        return True

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._input.put_nowait(_size(width, height))

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        status = NOT_RUN
        try:
            status = (await self._call(*self._operation())).exit_code
        except SandboxError as error:
            await self._on_event(Event(progress=f"Error: {error}"))
        finally:
            self._channel.exit(status)

    def _operation(self) -> tuple[Operation[Any, Any], dict[str, object]]:
        """Return the operation and the fields for what the client asked for."""
        if self._channel.get_subsystem():
            return SFTP, {}
        command = self._channel.get_command()
        # On most systems ssh sends the locale, which the image may not have.
        sent = {name.decode(errors="replace"): value for name, value in self._channel.get_environment_bytes().items()}
        env = {name: value.decode(errors="replace") for name, value in sent.items() if not _LOCALE.match(name)}
        if not self._terminal_filter:
            command = command or ["/bin/sh", "-c", EXEC_BEST_SHELL]
            return EXEC, {"command": command, "env": env, "timeout": None, "stream": True, "live_input": True}
        rows, columns = _size(*self._channel.get_terminal_size()[:2])
        terminal = {"term": self._channel.get_terminal_type() or "dumb", "rows": rows, "columns": columns}
        return SHELL, {"command": [command] if command else [], "env": env, **terminal}

    def _write_event(self, event: Event) -> None:
        if event.progress:
            notice = printable(event.progress, keep="\n") + "\n"
            self._channel.write_stderr(notice.replace("\n", "\r\n" if self._terminal_filter else "\n").encode())
        if event.stderr and not self._terminal_filter:
            self._channel.write_stderr(event.stderr)
        if event.stdout:
            self._channel.write(self._terminal_filter.filter(event.stdout) if self._terminal_filter else event.stdout)


class TunnelChannel(_Channel, asyncssh.SSHTCPSession[bytes]):
    """A channel that connects to a port of the sandbox."""

    _refusal: str | None = None

    async def open(self, port: int) -> Self:
        """Connect, and return once the port has answered, so that ssh can report a refusal."""
        self._task = asyncio.create_task(self._run(port))
        await self._is_ready.wait()
        if self._refusal is not None:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, self._refusal)
        return self

    async def _run(self, port: int) -> None:
        try:
            await self._call(TUNNEL, {"port": port})
        except SandboxError as error:
            self._refusal = printable(error.message)
        finally:
            self._is_ready.set()
            if self._channel:
                self._channel.close()
            else:
                self._refusal = self._refusal or "The connection was closed."

    def _write_event(self, event: Event) -> None:
        if event.stdout:
            self._channel.write(event.stdout)
        elif event.stdout is not None:
            self._channel.write_eof()


def _size(columns: int, rows: int) -> tuple[int, int]:
    return min(rows or 24, _MAX_TERMINAL_SIZE), min(columns or 80, _MAX_TERMINAL_SIZE)


def known_hosts(paths: RuntimePaths) -> Path:
    return paths.state / "ssh/known_hosts"


def host_key(paths: RuntimePaths) -> asyncssh.SSHKey:
    """Return the host key of all sandboxes of this state folder, and create it on first use.

    The key protects nothing, but ssh insists that it stay the same. Two processes that race to create it agree on one.
    """
    path = paths.state / "ssh/host_key"
    known = known_hosts(paths)
    paths.prepare()
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                _write_private(path, asyncssh.generate_private_key("ssh-ed25519").export_private_key(), os.link)
        key = asyncssh.import_private_key(path.read_bytes())
        line = f"{ALIAS} ".encode() + key.export_public_key()
        if not known.exists() or known.read_bytes() != line:
            _write_private(known, line, os.replace)
    except (OSError, asyncssh.KeyImportError) as error:
        message = f"The SSH host key cannot be used: {getattr(error, 'strerror', None) or error}."
        raise SandboxError("bad_folder", message, f"Remove {path.parent}, and a new key will be made.") from None
    return key


def _write_private(path: Path, data: bytes, place: Callable[[str, Path], None]) -> None:
    """Write a file atomically, readable only by this user. `place` puts it under its final name."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        place(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


class _Server(asyncssh.SSHServer):
    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox

    def begin_auth(self, username: str) -> bool:
        return False

    def session_requested(self) -> CommandChannel:
        return CommandChannel(self._session, self._sandbox)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        if dest_host.lower() not in _LOOPBACK:
            reason = "Only the sandbox's own localhost can be reached."
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, reason)
        return TunnelChannel(self._session, self._sandbox).open(dest_port)


async def serve(session: Session, sandbox: str, key: asyncssh.SSHKey) -> None:
    """Serve one SSH connection to the sandbox, until the client disconnects."""
    stdio_end, server_end = socket.socketpair()
    threading.Thread(target=_from_client, args=(stdio_end,), daemon=True).start()
    threading.Thread(target=_to_client, args=(stdio_end,), daemon=True).start()
    try:
        connection = await asyncssh.run_server(
            server_end,
            server_factory=lambda: _Server(session, sandbox),
            server_host_keys=[key],
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            x11_forwarding=False,
            gss_host=None,
            tcp_keepalive=False,
            login_timeout=0,  # the user may be reading ssh's question about the key
        )
    except (asyncssh.Error, OSError) as error:
        hint = "With no terminal and no arguments this is a ProxyCommand. See `jupyter sandbox ssh --help`."
        raise SandboxError("bad_request", f"No SSH client logged in: {error}.", hint) from None
    await connection.wait_closed()


def _from_client(server: socket.socket) -> None:
    """Copy standard input to the server.

    This runs in a thread, because standard input may be a pipe, a socket or a file, and must stay in blocking mode.
    """
    with contextlib.suppress(OSError):
        try:
            while data := os.read(0, _PIECE_BYTES):
                server.sendall(data)
        finally:
            server.shutdown(socket.SHUT_WR)


def _to_client(server: socket.socket) -> None:
    with contextlib.suppress(OSError):
        try:
            while rest := memoryview(server.recv(_PIECE_BYTES)):
                while rest:
                    rest = rest[os.write(1, rest) :]
        finally:
            server.shutdown(socket.SHUT_RDWR)
