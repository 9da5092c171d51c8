"""The relay's side that faces Jupyter: taking in what is signed with its key, and signing what goes to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...api.kernels import ConnectionInfo
from ...errors import SandboxError
from .messages import BadMessage, Message, Signer, TooLarge
from .sockets import Listeners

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
