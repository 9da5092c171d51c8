"""One HTTP connection to a gateway.

It is tied to no event loop. Jupyter's blocking managers run each step on whichever loop is at hand,
and stop that loop between steps.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import h11
import msgspec

from ..api.messages import Event
from ..api.operations import MAX_REQUEST_BYTES, Operation, ReplyT, RequestT, too_large
from ..errors import SandboxError

OnEvent = Callable[[Event], None]


class GatewayLost(SandboxError):
    def __init__(self) -> None:
        super().__init__("gateway_lost", "The sandbox gateway has stopped.", "Try again: a new one will start.")


class Connection:
    """Serves one call at a time. A call that is abandoned closes it."""

    def __init__(self, path: Path, connected: socket.socket) -> None:
        self.path = path
        self._socket = connected
        self._http = h11.Connection(h11.CLIENT)
        self._partial = bytearray()
        self._lines: deque[bytearray] = deque()

    @classmethod
    async def open(cls, path: Path) -> Self:
        """Raises GatewayLost if nothing listens there."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            while (code := connection.connect_ex(str(path))) != 0:
                if not isinstance(OSError(code, ""), BlockingIOError):
                    raise GatewayLost
                await asyncio.sleep(0.01)
        except BaseException:
            connection.close()
            raise
        return cls(path, connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    async def call(
        self, operation: Operation[RequestT, ReplyT], request: RequestT, on_event: OnEvent | None = None
    ) -> ReplyT:
        try:
            await self.send(operation, request)
            while isinstance(answer := await self.receive(operation), Event):
                if on_event:
                    on_event(answer)
        except SandboxError:
            raise
        except BaseException:
            self.close()
            raise
        return answer

    async def send(self, operation: Operation[RequestT, Any], request: RequestT) -> None:
        try:
            body = msgspec.json.encode(request)
        except UnicodeEncodeError:
            raise SandboxError(
                "bad_request",
                "A path, argument or variable is not valid UTF-8.",
                "Rename it or leave it out.",
            ) from None
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large()
        headers = [("Host", "gateway"), ("Content-Length", str(len(body)))]
        head = h11.Request(method="POST", target=f"/operations/{operation.name}", headers=headers)
        try:
            data = self._http.send(head) + self._http.send(h11.Data(body)) + self._http.send(h11.EndOfMessage())
            await asyncio.get_running_loop().sock_sendall(self._socket, data)
        except (OSError, h11.LocalProtocolError):
            raise GatewayLost from None

    async def receive(self, operation: Operation[Any, ReplyT]) -> Event | ReplyT:
        """The next event or the result of the call that was sent."""
        while (answer := self.poll(operation)) is None:
            loop = asyncio.get_running_loop()
            readable = asyncio.Event()
            descriptor = self._socket.fileno()
            loop.add_reader(descriptor, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(descriptor)
        return answer

    def poll(self, operation: Operation[Any, ReplyT]) -> Event | ReplyT | None:
        """Like `receive`, but gives None rather than wait."""
        while True:
            # The last line counts only once the response is over, so that the next call starts clean.
            is_last = bool(self._lines) and self._lines[0].startswith((b'{"result"', b'{"error"'))
            if self._lines and not is_last:
                return msgspec.json.decode(self._lines.popleft(), type=Event)
            if is_last and self._http.their_state is not h11.SEND_BODY:
                return self._conclude(operation, msgspec.json.decode(self._lines.popleft()))
            if not self._advance():
                return None

    def _conclude(self, operation: Operation[Any, ReplyT], last: dict[str, Any]) -> ReplyT:
        if self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if "error" in last:
            raise SandboxError(**last["error"])
        return msgspec.convert(last["result"], operation.reply)

    def _advance(self) -> bool:
        try:
            event = self._http.next_event()
            if event is h11.NEED_DATA:
                self._http.receive_data(self._socket.recv(256 * 1024))
        except BlockingIOError:
            return False
        except (OSError, h11.RemoteProtocolError):
            raise GatewayLost from None
        if isinstance(event, h11.ConnectionClosed):
            raise GatewayLost
        if isinstance(event, h11.Data):
            self._partial += event.data
            if b"\n" in event.data:
                *lines, self._partial = self._partial.split(b"\n")
                self._lines.extend(lines)
        return True
