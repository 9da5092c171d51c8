"""The relay's side that faces Jupyter: the ZeroMQ sockets, and signing and checking messages with Jupyter's key."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import zmq

from ...aio import wait_at_most
from ...api.kernels import RECONNECT_SECONDS, ConnectionInfo
from ...errors import SandboxError
from ...outputs import budget
from .messages import BadMessage, Message, Signer, TooLarge

log = logging.getLogger(__name__)

_SOCKET_TYPES = {
    "shell": zmq.ROUTER,
    "control": zmq.ROUTER,
    "stdin": zmq.ROUTER,
    "iopub": zmq.XPUB,
    "hb": zmq.ROUTER,
}


# As plain numbers: arithmetic on pyzmq's enums costs more than the calls that they are for.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
_MORE = int(zmq.SNDMORE)
_send: Callable[..., object] = zmq.backend.Socket.send
_ZERO_COPY_BYTES = 1 << 20
"""Frames of at least this size are sent without a copy. For smaller ones, copying is faster."""
_MAX_SEEN_MESSAGES = 4096
_MAX_REPLY_DELAY = 5.0
_SUBSCRIBER_SECONDS = 2
"""How long the first cell waits for a client to subscribe to outputs. A client need not subscribe at all."""


class _AsyncSocket:
    """A ZeroMQ socket on the event loop, at a fraction of zmq.asyncio's cost for each message."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(socket.fileno(), self._poll)

    async def receive(self) -> list[bytes]:
        await asyncio.sleep(0)
        while not self._poll():
            self._readable.clear()
            await self._readable.wait()
        return self._socket.recv_multipart()

    def send(self, frames: list[bytes]) -> None:
        """Send a message without waiting. These socket types drop what a client is too slow to take."""
        if not self._socket.closed:
            for frame in frames[:-1]:
                _send(self._socket, frame, _MORE, len(frame) < _ZERO_COPY_BYTES)
            _send(self._socket, frames[-1], 0, len(frames[-1]) < _ZERO_COPY_BYTES)
            self._poll()

    def bind(self, address: str) -> None:
        self._socket.bind(address)
        self._poll()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _poll(self) -> bool:
        """Return True, and wake the receiver, if a message is waiting.

        Call it after every use of the socket. The descriptor signals only changes, and any use may consume the signal.
        """
        events = self._socket.get(_EVENTS)
        is_readable = isinstance(events, int) and bool(int(events) & _READABLE)
        if is_readable:
            self._readable.set()
        return is_readable


class Listeners:
    """The five sockets that Jupyter connects to.

    They stay bound from one kernel to the next, so a connected client never has to reconnect.
    """

    def __init__(self, info: ConnectionInfo, folder: Path, runtime: Path) -> None:
        self.info = info
        self.sockets: dict[str, _AsyncSocket] = {}
        self._folder = folder
        parent = Path(info.ip).parent
        self._symlink = parent if info.transport == "ipc" and parent.parent == runtime else None
        """The symlink to `folder` through which Jupyter finds the sockets, if their path is in the runtime folder."""

    async def bind(self) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        for name, kind in _SOCKET_TYPES.items():
            socket = context.socket(kind)
            self.sockets[name] = _AsyncSocket(socket)
            socket.linger = 200
            if kind == zmq.ROUTER:
                socket.router_handover = 1
            else:
                socket.setsockopt(zmq.XPUB_VERBOSE, 1)
                # Past this, messages for a slow client are dropped in silence. The budget cuts first, and says so.
                socket.sndhwm = budget.MAX_MESSAGES
            await self._bind(socket, name)

    def create_symlinks(self) -> None:
        """Make the socket paths that Jupyter knows.

        They are only symlinks, because Jupyter deletes a kernel's socket files whenever the kernel stops.
        """
        if self._symlink:
            for name in _SOCKET_TYPES:
                _replace_symlink(self._folder / f"{Path(self.info.ip).name}-{self._port(name)}", Path(name))
            _replace_symlink(self._symlink, self._folder)

    def restore(self) -> None:
        """Make the sockets' files again if they have been removed from the runtime folder. Clients stay connected."""
        if not self._symlink:
            return
        missing = [name for name in self.sockets if not (self._folder / name).exists()]
        for name in missing:
            log.debug("Binding the %s socket again, because its file was removed", name)
            with contextlib.suppress(zmq.ZMQError):  # the folder has gone again, and the next call will make it
                self.sockets[name].bind(f"ipc://{self._folder / name}")
        if missing or not all(os.path.exists(f"{self.info.ip}-{self._port(name)}") for name in self.sockets):
            self.create_symlinks()

    def close(self) -> None:
        for socket in self.sockets.values():
            socket.close()
        with contextlib.suppress(OSError):
            if self._symlink and self._symlink.readlink() == self._folder:
                self._symlink.unlink()
            elif self.info.transport == "ipc" and not self._symlink:
                for name in self.sockets:
                    os.unlink(f"{self.info.ip}-{self._port(name)}")

    async def _bind(self, socket: zmq.Socket[bytes], name: str) -> None:
        info = self.info
        if self._symlink:
            address = f"ipc://{self._folder / name}"
        else:
            separator = ":" if info.transport == "tcp" else "-"
            address = f"{info.transport}://{info.ip}{separator}{self._port(name)}"
        # An editor restarts a kernel on the same ports, which the last sandbox may still be giving up.
        for attempts_left in reversed(range(60)):
            try:
                if info.curve_secretkey:
                    socket.curve_secretkey = info.curve_secretkey.encode()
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
        return int(getattr(self.info, f"{name}_port"))


def _replace_symlink(path: Path, target: Path) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@dataclass
class _Delay:
    """The messages that wait for one cell's final status, each with its channel."""

    cell: Message
    timer: asyncio.TimerHandle
    messages: list[tuple[str, list[bytes]]] = field(default_factory=list)


class Frontend:
    """Exchanges messages with Jupyter's clients, as a kernel would."""

    def __init__(self, info: ConnectionInfo, folder: Path, runtime: Path) -> None:
        self.info = info
        self.listeners = Listeners(info, folder, runtime)
        self._seen: dict[tuple[str, str], None] = {}
        self._may_run_cells = asyncio.Event()
        self._restarted_at: datetime | None = None
        self._delays: dict[str, _Delay] = {}
        """By the cell's id, oldest first."""
        try:
            self.signer = Signer(info.key, info.signature_scheme)
        except ValueError:
            raise SandboxError(
                "bad_request",
                f"The signature scheme {info.signature_scheme!a} is unknown.",
                "Use hmac-sha256.",
            ) from None

    def note_restart(self) -> None:
        """Expect clients of an earlier kernel, which may have to reconnect and may still have messages for it."""
        self._restarted_at = datetime.now(UTC)

    async def receive(self, channel: str) -> Message:
        """Return the next valid request on a channel. Malformed, forged, repeated and outdated ones are dropped.

        The first cell is returned only once clients have had time to subscribe to its outputs.
        """
        while True:
            try:
                message = Message.parse(await self.listeners.sockets[channel].receive(), self.signer)
            except (BadMessage, TooLarge):
                continue
            if self.info.key and self._is_replay(message):
                continue
            if message.type == "shutdown_request" and self._predates_restart(message):
                log.debug("Dropping a shutdown request that was meant for the previous kernel")
                continue
            if message.type == "execute_request" and not self._may_run_cells.is_set():
                await self._wait_for_subscribers()
            return message

    def send(self, channel: str, frames: list[bytes]) -> None:
        if channel == "shell":
            self._send_after_delays(channel, frames)
        else:
            self.listeners.sockets[channel].send(frames)

    def _send_after_delays(self, channel: str, frames: list[bytes]) -> None:
        if self._delays:
            next(reversed(self._delays.values())).messages.append((channel, frames))
        else:
            self.listeners.sockets[channel].send(frames)

    def delay_replies(self, cell: Message, on_overdue: Callable[[], object]) -> None:
        """Keep the next shell messages back until `resume_replies` is called for this cell.

        Filtering a cell's outputs and checking its effects take time. Once a client has the reply, it waits only
        briefly for the rest, since a plain kernel has sent that by then. `on_overdue` is called if the delay lasts
        longer than `_MAX_REPLY_DELAY`.
        """
        if cell.id not in self._delays:
            self._delays[cell.id] = _Delay(cell, asyncio.get_running_loop().call_later(_MAX_REPLY_DELAY, on_overdue))

    def resume_replies(self, cell_id: str) -> None:
        """Send the messages that wait for this cell, or for an earlier one."""
        while cell_id in self._delays:
            oldest = self._delays.pop(next(iter(self._delays)))
            oldest.timer.cancel()
            for channel, frames in oldest.messages:
                self.listeners.sockets[channel].send(frames)

    def end_delayed_cells(self) -> None:
        """Send the final status and the reply of each cell whose kernel has gone after replying."""
        for delay in list(self._delays.values()):
            self.publish("status", {"execution_state": "idle"}, delay.cell.header)
            self.resume_replies(delay.cell.id)

    def publish(self, type: str, content: dict[str, Any], parent: dict[str, Any], topic: bytes = b"") -> None:
        self.send("iopub", Message.make(type, content, parent, [topic or type.encode()]).frames(self.signer))

    def answer(self, request: Message, reply: Message) -> None:
        """Answer a shell request in the kernel's place, once the cells before it have ended."""
        busy = Message.make("status", {"execution_state": "busy"}, request.header, [b"status"])
        idle = Message.make("status", {"execution_state": "idle"}, request.header, [b"status"])
        for channel, message in (("iopub", busy), ("shell", reply), ("iopub", idle)):
            self._send_after_delays(channel, message.frames(self.signer))

    async def answer_heartbeats(self, is_alive: Callable[[], object]) -> None:
        """Answer heartbeats while `is_alive` returns a true value. Runs until cancelled."""
        while True:
            beat = await self.listeners.sockets["hb"].receive()
            if is_alive():
                self.send("hb", beat)

    async def welcome_subscribers(self) -> None:
        """Send `iopub_welcome` to each new subscriber. Runs until cancelled."""
        while True:
            event = (await self.listeners.sockets["iopub"].receive())[0]
            if event[:1] == b"\x01":
                self.publish("iopub_welcome", {"subscription": event[1:].decode(errors="replace")}, {}, event[1:])
                # A server has several subscribers, and each reconnects on its own timer.
                delay = RECONNECT_SECONDS if self._restarted_at else 0
                asyncio.get_running_loop().call_later(delay, self._may_run_cells.set)

    async def _wait_for_subscribers(self) -> None:
        """Wait briefly for clients to subscribe, since outputs that are published before that are lost.

        A client that reconnects after a restart renews its subscription only when it next reads iopub, which may be
        after it has sent a cell.
        """
        log.debug("The first cell waits for clients to subscribe to outputs")
        await wait_at_most(_SUBSCRIBER_SECONDS, self._may_run_cells.wait())
        self._may_run_cells.set()

    def _predates_restart(self, message: Message) -> bool:
        """Return True if a message was made before the last restart. ZeroMQ keeps one until it can deliver it."""
        if self._restarted_at is None:
            return False
        try:
            return datetime.fromisoformat(message.header["date"]) < self._restarted_at
        except (KeyError, TypeError, ValueError):  # no date, or one without a time zone
            return False

    def _is_replay(self, message: Message) -> bool:
        """Return True if this message has been seen before.

        The kernel would silently drop a repeat, and a cell that gets no answer would block the queue.
        """
        key = message.id, str(message.header.get("date"))
        if key in self._seen:
            return True
        self._seen[key] = None
        if len(self._seen) > _MAX_SEEN_MESSAGES:
            del self._seen[next(iter(self._seen))]
        return False
