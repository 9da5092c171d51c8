"""A stand-in kernel that answers Jupyter after a restart that could not start a sandbox.

Jupyter has no state for a failed restart: it shows "Restarting" for ever, and refuses the next one. So the restart is
made to succeed with this kernel, which runs no code and answers each cell with the error.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from ..api.kernels import RECONNECT_SECONDS, ConnectionInfo
from ..api.paths import RuntimePaths, try_lock
from ..errors import SandboxError
from ..text import printable
from ..version import __version__

_SOCKET_TYPES = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.PUB, "hb": zmq.ROUTER}


class ErrorKernel:
    """A kernel that listens on the caller's event loop, from its creation until it is closed or shut down."""

    def __init__(self, sockets: ConnectionInfo, language: str, error: SandboxError) -> None:
        self.is_running = True
        self._language = language
        self._text = printable(
            f"The sandbox could not start, so this cell did not run.\n{error}\nThen restart the kernel.", keep="\n"
        )
        self._session = Session(key=sockets.key.encode(), signature_scheme=sockets.signature_scheme)
        self._sockets: dict[str, zmq.asyncio.Socket] = {}
        with contextlib.ExitStack() as resources:
            _make_socket_folder(Path(sockets.ip).parent, resources)
            for channel, socket_type in _SOCKET_TYPES.items():
                socket = resources.enter_context(zmq.asyncio.Context.instance().socket(socket_type))
                socket.linger = 200
                if sockets.curve_secretkey:
                    socket.curve_secretkey = sockets.curve_secretkey.encode()
                    socket.curve_server = True
                socket.bind(f"ipc://{sockets.ip}-{getattr(sockets, f'{channel}_port')}")
                self._sockets[channel] = socket
            for work in (self._serve("shell"), self._serve("control"), self._echo_heartbeats()):
                resources.callback(asyncio.create_task(work).cancel)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self.is_running = False
        self._resources.close()

    async def _echo_heartbeats(self) -> None:
        socket = self._sockets["hb"]
        while True:
            await socket.send_multipart(await socket.recv_multipart())

    async def _serve(self, channel: str) -> None:
        await asyncio.sleep(RECONNECT_SECONDS)  # a cell may be waiting, and its error must find the subscribers
        while True:
            frames = await self._sockets[channel].recv_multipart()
            try:
                route, parts = self._session.feed_identities(frames)
                request = self._session.deserialize(parts)
            except (ValueError, TypeError, KeyError):  # a kernel drops what is malformed, or wrongly signed
                continue
            await self._send("iopub", "status", {"execution_state": "busy"}, request)
            if request["msg_type"] == "execute_request" and not request["content"].get("silent"):
                await self._send("iopub", "error", self._error(), request)
            if request["msg_type"].endswith("_request"):
                reply_type = request["msg_type"].replace("_request", "_reply")
                await self._send(channel, reply_type, self._reply_to(request), request, route)
            await self._send("iopub", "status", {"execution_state": "idle"}, request)
            if request["msg_type"] == "shutdown_request":
                self.is_running = False

    def _reply_to(self, request: dict[str, Any]) -> dict[str, Any]:
        match request["msg_type"]:
            case "kernel_info_request":
                return {
                    "status": "ok",
                    "protocol_version": "5.3",
                    "implementation": "sandbox-kernel",
                    "implementation_version": __version__,
                    "language_info": {"name": self._language},
                    "banner": self._text,
                    "help_links": [],
                }
            case "comm_info_request":
                return {"status": "ok", "comms": {}}
            case "shutdown_request":
                return {"status": "ok", "restart": bool(request["content"].get("restart"))}
            case _:
                return {"status": "error", "execution_count": None, **self._error()}

    def _error(self) -> dict[str, Any]:
        return {"ename": "SandboxError", "evalue": self._text, "traceback": [self._text]}

    async def _send(
        self,
        channel: str,
        message_type: str,
        content: dict[str, Any],
        request: dict[str, Any],
        route: list[bytes] | None = None,
    ) -> None:
        message = self._session.msg(message_type, content, parent=request["header"])
        await self._sockets[channel].send_multipart(self._session.serialize(message, route or [message_type.encode()]))


def _make_socket_folder(alias: Path, resources: contextlib.ExitStack) -> None:
    """Point the kernel's socket names at a new folder, which is laid out and locked like a gateway's.

    The clean-up of dead gateways then keeps the folder while this process lives, and removes it afterwards.
    """
    paths = RuntimePaths.locate()
    paths.prepare()
    top = paths.runtime / f"g-{secrets.token_hex(4)}"
    (top / "sockets").mkdir(0o700, parents=True)
    resources.callback(shutil.rmtree, top, ignore_errors=True)
    lock = os.open(top, os.O_RDONLY)
    resources.callback(os.close, lock)
    try_lock(lock)
    alias.unlink(missing_ok=True)
    alias.symlink_to(top / "sockets")
    resources.callback(_remove_alias, alias, top / "sockets")


def _remove_alias(alias: Path, folder: Path) -> None:
    """Remove the symlink, unless a gateway has since pointed it elsewhere."""
    with contextlib.suppress(OSError):
        if alias.readlink() == folder:
            alias.unlink()
