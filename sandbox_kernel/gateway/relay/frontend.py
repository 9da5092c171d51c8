"""The relay's side that faces Jupyter: taking in what is signed with its key, and signing what goes to it."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from ...api.kernels import ConnectionInfo
from ...errors import SandboxError
from ...outputs import budget
from .messages import BadMessage, Message, Signer, TooLarge

_KINDS = {
    "shell": zmq.ROUTER,
    "control": zmq.ROUTER,
    "stdin": zmq.ROUTER,
    "iopub": zmq.XPUB,
    "hb": zmq.ROUTER,
}


# As plain numbers: arithmetic on pyzmq's enums costs more than the calls that they are for.
_EVENTS, _READABLE, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_send: Callable[..., object] = zmq.backend.Socket.send
_WORTH_LENDING = 1 << 20
"""ZeroMQ is given a copy of a smaller frame."""


class Port:
    """A ZeroMQ socket on the event loop, at a fraction of zmq.asyncio's cost for each message."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(socket.fileno(), self._look)

    async def receive(self) -> list[bytes]:
        await asyncio.sleep(0)
        while not self._look():
            self._readable.clear()
            await self._readable.wait()
        return self._socket.recv_multipart()

    def send(self, frames: list[bytes]) -> None:
        """Never waits: these kinds of socket drop what a client is too slow to take."""
        if not self._socket.closed:
            for frame in frames[:-1]:
                _send(self._socket, frame, _MORE, len(frame) < _WORTH_LENDING)
            _send(self._socket, frames[-1], 0, len(frames[-1]) < _WORTH_LENDING)
            self._look()

    def bind(self, address: str) -> None:
        self._socket.bind(address)
        self._look()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _look(self) -> bool:
        """The descriptor signals changes only, and any use of the socket may swallow that signal."""
        events = self._socket.get(_EVENTS)
        if waiting := isinstance(events, int) and bool(int(events) & _READABLE):
            self._readable.set()
        return waiting


class Listeners:
    """They stay bound from one kernel to the next, so a client that is connected never has to reconnect."""

    def __init__(self, wanted: ConnectionInfo, folder: Path, runtime: Path) -> None:
        self.wanted = wanted
        self.ports: dict[str, Port] = {}
        self._folder = folder
        alias = Path(wanted.ip).parent
        self._alias = alias if wanted.transport == "ipc" and alias.parent == runtime else None

    async def bind(self) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        for name, kind in _KINDS.items():
            socket = context.socket(kind)
            self.ports[name] = Port(socket)
            socket.linger = 200
            if kind == zmq.ROUTER:
                socket.router_handover = 1
            else:
                socket.setsockopt(zmq.XPUB_VERBOSE, 1)
                # Past this, messages for a slow client are dropped in silence. The budget cuts first, and says so.
                socket.sndhwm = budget.MAX_MESSAGES
            await self._bind(socket, name)

    def publish_names(self) -> None:
        """Jupyter deletes a kernel's socket files whenever it stops, so the names that it knows are only links."""
        if self._alias:
            for name in _KINDS:
                _link(self._folder / f"{Path(self.wanted.ip).name}-{self._port(name)}", Path(name))
            _link(self._alias, self._folder)

    def restore(self) -> None:
        """Make the sockets' files again if they have been removed from the runtime folder. Clients stay connected."""
        if not self._alias:
            return
        missing = [name for name in self.ports if not (self._folder / name).exists()]
        for name in missing:
            with contextlib.suppress(zmq.ZMQError):  # the folder has gone again, and the next call will make it
                self.ports[name].bind(f"ipc://{self._folder / name}")
        if missing or not all(os.path.exists(f"{self.wanted.ip}-{self._port(name)}") for name in self.ports):
            self.publish_names()

    def close(self) -> None:
        for socket in self.ports.values():
            socket.close()
        with contextlib.suppress(OSError):
            if self._alias and self._alias.readlink() == self._folder:
                self._alias.unlink()
            elif self.wanted.transport == "ipc" and not self._alias:
                for name in self.ports:
                    os.unlink(f"{self.wanted.ip}-{self._port(name)}")

    async def _bind(self, socket: zmq.Socket[bytes], name: str) -> None:
        wanted = self.wanted
        if self._alias:
            address = f"ipc://{self._folder / name}"
        else:
            address = f"{wanted.transport}://{wanted.ip}{':' if wanted.transport == 'tcp' else '-'}{self._port(name)}"
        # An editor restarts a kernel on the same ports, which the last sandbox may still be giving up.
        for attempts_left in reversed(range(60)):
            try:
                if wanted.curve_secretkey:
                    socket.curve_secretkey = wanted.curve_secretkey.encode()
                    socket.curve_server = True
                socket.bind(address)
                return
            except zmq.ZMQError as error:
                if error.errno != zmq.EADDRINUSE or not attempts_left:
                    raise SandboxError(
                        "bad_connection",
                        f"Cannot listen at {address}: {os.strerror(error.errno or 0)}.",
                        "Start the kernel again, with a new connection file.",
                    ) from None
            await asyncio.sleep(0.05)

    def _port(self, name: str) -> int:
        return int(getattr(self.wanted, f"{name}_port"))


def _link(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


_MAX_SEEN = 4096


class Frontend:
    def __init__(self, wanted: ConnectionInfo, folder: Path, runtime: Path) -> None:
        self.wanted = wanted
        self.listeners = Listeners(wanted, folder, runtime)
        self._seen: dict[tuple[str, str], None] = {}
        try:
            self.signer = Signer(wanted.key, wanted.signature_scheme)
        except ValueError:
            raise SandboxError(
                "bad_request",
                f"The signature scheme {wanted.signature_scheme!a} is unknown.",
                "Use hmac-sha256.",
            ) from None

    async def receive(self, channel: str) -> Message:
        """The next one that a kernel would take."""
        while True:
            try:
                message = Message.parse(await self.listeners.ports[channel].receive(), self.signer)
            except (BadMessage, TooLarge):
                continue
            if not (self.wanted.key and self._is_replay(message)):
                return message

    def send(self, channel: str, frames: list[bytes]) -> None:
        self.listeners.ports[channel].send(frames)

    def publish(self, type: str, content: dict[str, Any], parent: dict[str, Any], topic: bytes = b"") -> None:
        self.send("iopub", Message.make(type, content, parent, [topic or type.encode()]).frames(self.signer))

    def answer(self, request: Message, reply: Message) -> None:
        """A shell request, in the kernel's place."""
        self.publish("status", {"execution_state": "busy"}, request.header)
        self.send("shell", reply.frames(self.signer))
        self.publish("status", {"execution_state": "idle"}, request.header)

    async def echo(self, is_alive: Callable[[], object]) -> None:
        while True:
            beat = await self.listeners.ports["hb"].receive()
            if is_alive():
                self.send("hb", beat)

    async def welcome(self) -> None:
        while True:
            event = (await self.listeners.ports["iopub"].receive())[0]
            if event[:1] == b"\x01":
                self.publish("iopub_welcome", {"subscription": event[1:].decode(errors="replace")}, {}, event[1:])

    def _is_replay(self, message: Message) -> bool:
        """The kernel would drop a repeat in silence, and a cell that gets no answer would block the queue."""
        key = message.header["msg_id"], str(message.header.get("date"))
        if key in self._seen:
            return True
        self._seen[key] = None
        if len(self._seen) > _MAX_SEEN:
            del self._seen[next(iter(self._seen))]
        return False
