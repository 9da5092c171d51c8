"""An SSH server for one connection, on standard input and output.

Whoever started it has the user's rights already, so it asks for no login. asyncssh refuses whatever is not granted
here, and that must stay so: its own SFTP, scp and forwarding would act on the host.
"""

import contextlib
import os
import socket
import threading
from typing import Any

import asyncssh

from ...client import Session
from ...errors import SandboxError
from .channels import Command, Tunnel

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PIECE = 256 << 10


class _Server(asyncssh.SSHServer):
    def __init__(self, session: Session, sandbox: str) -> None:
        self._session, self._sandbox = session, sandbox

    def begin_auth(self, username: str) -> bool:
        return False

    def session_requested(self) -> Command:
        return Command(self._session, self._sandbox)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        if dest_host.lower() not in _LOOPBACK:
            reason = "Only the sandbox's own localhost can be reached."
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, reason)
        return Tunnel(self._session, self._sandbox).open(dest_port)


async def serve(session: Session, sandbox: str, key: asyncssh.SSHKey) -> None:
    ours, theirs = socket.socketpair()
    threading.Thread(target=_from_client, args=(ours,), daemon=True).start()
    threading.Thread(target=_to_client, args=(ours,), daemon=True).start()
    try:
        connection = await asyncssh.run_server(
            theirs,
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
    """On a thread, since standard input may be a pipe, a socket or a file, and its mode is not ours to change."""
    with contextlib.suppress(OSError):
        try:
            while data := os.read(0, _PIECE):
                server.sendall(data)
        finally:
            server.shutdown(socket.SHUT_WR)


def _to_client(server: socket.socket) -> None:
    with contextlib.suppress(OSError):
        try:
            while rest := memoryview(server.recv(_PIECE)):
                while rest:
                    rest = rest[os.write(1, rest) :]
        finally:
            server.shutdown(socket.SHUT_RDWR)
