"""One HTTP connection to a gateway.

It is tied to no event loop. Jupyter's blocking managers run each step on whichever loop is at hand,
and stop that loop between steps.
"""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from pathlib import Path
from typing import Any, Self

import h11
import msgspec

from ..api.messages import Event
from ..api.operation import MAX_REQUEST_BYTES, Operation, ReplyT, RequestT, too_large
from ..errors import SandboxError
from ..wire import records

OnEvent = Callable[[Event], Awaitable[None] | None]
"""One that waits holds the gateway back meanwhile."""
Feed = AsyncIterable[bytes | tuple[int, int]]
"""A call's input. A pair is a terminal's new rows and columns."""

_PIECE = 1 << 20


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

    @property
    def is_usable(self) -> bool:
        """Between calls: whether both ends still have it open."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def call(
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> ReplyT:
        feeding = None
        try:
            await self.send(operation, request)
            while isinstance(answer := await self._receive_unless_failed(operation, feeding), Event):
                if answer.ready and feed is not None:
                    feeding = asyncio.create_task(self._feed(feed))
                elif on_event and (waiting := on_event(answer)):
                    await waiting
        except BaseException as error:
            if not isinstance(error, SandboxError) or self._http.our_state is not h11.IDLE:
                await _stop(feeding)
                self.close()
            raise
        finally:
            if feeding:
                await _stop(feeding)
                self.close()
        return answer

    async def _receive_unless_failed(
        self, operation: Operation[Any, ReplyT], feeding: asyncio.Task[None] | None
    ) -> Event | ReplyT:
        """Input that fails must cancel the call, and not pass for input that has ended."""
        if feeding is None:
            return await self.receive(operation)
        receiving = asyncio.create_task(self.receive(operation))
        try:
            await asyncio.wait((receiving, feeding), return_when=asyncio.FIRST_COMPLETED)
            if feeding.done():
                feeding.result()
            return await receiving
        finally:
            await _stop(receiving)

    async def _feed(self, feed: Feed) -> None:
        async def send(kind: int, body: bytes) -> bool:
            try:
                await asyncio.get_running_loop().sock_sendall(self._socket, records.record(kind, body))
            except OSError:  # the call is over, and its reply will say how
                return False
            return True

        async for item in feed:
            if isinstance(item, tuple):
                await send(records.RESIZE, records.WINDOW_SIZE.pack(*item))
                continue
            for at in range(0, len(item), _PIECE):
                if not await send(records.STDIN, item[at : at + _PIECE]):
                    return
        await send(records.STDIN, b"")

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


async def _stop(task: asyncio.Task[Any] | None) -> None:
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
