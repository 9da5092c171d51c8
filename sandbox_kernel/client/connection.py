"""One HTTP connection to a gateway.

A connection belongs to no event loop. Jupyter's blocking managers run each step on whichever loop is available, and
stop that loop between steps.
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
"""A handler of a call's events. While an async one runs, the gateway is held back."""
Feed = AsyncIterable[bytes | tuple[int, int]]
"""A call's input: bytes, or a terminal's new size as (rows, columns)."""

_PIECE_BYTES = 1 << 20


class GatewayLost(SandboxError):
    """Nothing listens on the gateway's socket, or the gateway closed the connection."""

    def __init__(self) -> None:
        super().__init__("gateway_lost", "The sandbox gateway has stopped.", "Try again: a new one will start.")


class Connection:
    """A connection that serves one call at a time. Abandoning a call closes it, which cancels that call."""

    def __init__(self, path: Path, connected: socket.socket) -> None:
        self.path = path
        self._socket = connected
        self._http = h11.Connection(h11.CLIENT)
        self._partial = bytearray()
        self._lines: deque[bytearray] = deque()

    @classmethod
    async def open(cls, path: Path) -> Self:
        """Connect to a gateway's socket. Raise GatewayLost if nothing listens there."""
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
        """True if both ends still have the connection open. Check this only between calls."""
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
        """Send a request, pass its events to `on_event`, and return its reply.

        `feed` is sent once the gateway is ready for input. A call that has sent input closes the connection when it
        ends.
        """
        feeding = None
        try:
            await self.send(operation, request)
            while isinstance(message := await self._receive_unless_failed(operation, feeding), Event):
                if message.ready and feed is not None:
                    feeding = asyncio.create_task(self._feed(feed))
                elif on_event and (waiting := on_event(message)):
                    await waiting
        except BaseException as error:
            if not isinstance(error, SandboxError) or self._http.our_state is not h11.IDLE:
                await _cancel(feeding)
                self.close()
            raise
        finally:
            if feeding:
                await _cancel(feeding)
                self.close()
        return message

    async def _receive_unless_failed(
        self, operation: Operation[Any, ReplyT], feeding: asyncio.Task[None] | None
    ) -> Event | ReplyT:
        """Receive the next message, or raise the error of the task that sends input.

        Input that fails must cancel the call. It must not look like input that has ended.
        """
        if feeding is None:
            return await self.receive(operation)
        receiving = asyncio.create_task(self.receive(operation))
        try:
            await asyncio.wait((receiving, feeding), return_when=asyncio.FIRST_COMPLETED)
            if feeding.done():
                feeding.result()
            return await receiving
        finally:
            await _cancel(receiving)

    async def _feed(self, feed: Feed) -> None:
        async def send(kind: int, body: bytes) -> bool:
            try:
                await asyncio.get_running_loop().sock_sendall(self._socket, records.record(kind, body))
            except OSError:  # the call has ended, and its reply says why
                return False
            return True

        async for item in feed:
            if isinstance(item, tuple):
                await send(records.RESIZE, records.WINDOW_SIZE.pack(*item))
                continue
            for start in range(0, len(item), _PIECE_BYTES):
                if not await send(records.STDIN, item[start : start + _PIECE_BYTES]):
                    return
        await send(records.STDIN, b"")

    async def send(self, operation: Operation[RequestT, Any], request: RequestT) -> None:
        """Send a request. Use `receive` or `poll` to get its events and its reply."""
        try:
            body = msgspec.json.encode(request)
        except UnicodeEncodeError as error:
            raise operation.refusal(error) from None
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
        """Wait for the next event, or the reply, of the request that was sent."""
        while (message := self.poll(operation)) is None:
            await wait_readable(self._socket.fileno())
        return message

    def poll(self, operation: Operation[Any, ReplyT]) -> Event | ReplyT | None:
        """Do as `receive` does, but return None instead of waiting."""
        while True:
            # Return the last line only after the whole response is read, so that the next call starts clean.
            is_last = bool(self._lines) and self._lines[0].startswith((b'{"result"', b'{"error"'))
            if self._lines and not is_last:
                return msgspec.json.decode(self._lines.popleft(), type=Event)
            if is_last and self._http.their_state is not h11.SEND_BODY:
                return self._decode_result(operation, msgspec.json.decode(self._lines.popleft()))
            if not self._read_more():
                return None

    def _decode_result(self, operation: Operation[Any, ReplyT], last: dict[str, Any]) -> ReplyT:
        if self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if "error" in last:
            raise SandboxError(**last["error"])
        return msgspec.convert(last["result"], operation.reply)

    def _read_more(self) -> bool:
        """Process one HTTP event without waiting. Return False if no data is available."""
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


async def wait_readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


async def _cancel(task: asyncio.Task[Any] | None) -> None:
    if task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
