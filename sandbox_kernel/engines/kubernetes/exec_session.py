"""One of our programs, running in a pod through the API server's `exec`.

Each WebSocket message begins with its channel's number. Our programs speak on stderr, a line of JSON at a time.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from ...errors import SandboxError
from ...text import TailBuffer, printable
from .api import PATIENCE, PODS, ClusterApi, Json

_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_CAN_CLOSE = "v5.channel.k8s.io"
_LONGEST_LINE = 1 << 16
_READ_AND_RUN = "import json,sys;exec(json.loads(sys.stdin.buffer.readline()))"
"""A command travels in the URL, which has no room for a program."""


class ExecSession:
    def __init__(self, client: Any, socket: Any) -> None:
        self.has_exited = False
        """If not, and there is no more to hear, then the connection was dropped."""
        self.noise = TailBuffer()
        """What the program or the cluster said besides messages."""
        self.on_output: Callable[[bytes], Awaitable[None]] | None = None
        self._client, self._socket = client, socket
        self._lines = b""

    @classmethod
    async def open(cls, api: ClusterApi, pod: str, container: str, program: str, pings: bool) -> "ExecSession":
        """The program's one argument is the container's name. A ping's answer would wait behind unread input."""
        given = await asyncio.to_thread(api.credentials)
        aiohttp = await asyncio.to_thread(__import__, "aiohttp")
        query = [("container", container), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in ("python3", "-I", "-S", "-c", _READ_AND_RUN, container)]
        client = aiohttp.ClientSession()
        try:
            async with asyncio.timeout(PATIENCE):
                socket = await client.ws_connect(
                    f"{api.url(PODS, pod, 'exec')}?{urlencode(query)}",
                    protocols=(_CAN_CLOSE, "v4.channel.k8s.io"),
                    headers=given.headers,
                    ssl=given.tls,
                    server_hostname=given.server_name,
                    proxy=given.proxy or None,
                    heartbeat=PATIENCE if pings else None,
                    timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
                )
            session = cls(client, socket)
            await session.send(json.dumps(program).encode() + b"\n")
        except BaseException as error:
            await client.close()
            if isinstance(error, aiohttp.WSServerHandshakeError):
                said = "the account cannot use pods/exec" if error.status == 403 else f"exec got status {error.status}"
                raise api.refusal(error.status, said) from None
            if isinstance(error, aiohttp.ClientError | OSError):
                raise api.unreachable(error) from None
            raise
        return session

    async def send(self, data: bytes) -> None:
        """If the connection has gone, `hear` is where that shows."""
        await self._send(bytes([_STDIN]) + data)

    async def end_input(self) -> bool:
        """False if the cluster is too old to pass that on."""
        if can := self._socket.protocol == _CAN_CLOSE:
            await self._send(bytes([_CLOSE, _STDIN]))
        return bool(can)

    async def hear(self) -> Json | None:
        """The next message, or None if there will be no more. Output is passed on meanwhile."""
        while True:
            line, is_whole, rest = self._lines.partition(b"\n")
            if is_whole or len(line) > _LONGEST_LINE:
                self._lines = rest
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(message := json.loads(line), dict):
                        return message
                self.noise.add(line + b"\n")
            elif not await self._receive():
                return None

    async def close(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await self._socket.close()
        finally:
            await self._client.close()

    async def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._socket.send_bytes(message)

    async def _receive(self) -> bool:
        message = await self._socket.receive()
        if message.type.name != "BINARY":
            return False
        channel, data = message.data[0] if message.data else None, message.data[1:]
        if data and channel == _STDOUT and self.on_output:
            await self.on_output(data)
        elif channel == _STDERR:
            self._lines += data
        elif data and channel == _STATUS:
            with contextlib.suppress(ValueError, AttributeError):
                status = json.loads(data)
                self.has_exited = status.get("status") == "Success" or status.get("reason") == "NonZeroExitCode"
                self.noise.add(str(status.get("message", "")).encode(errors="replace"))
            return False
        return True


class PodLost(SandboxError):
    def __init__(self, what: str) -> None:
        hint = "Try again. `kubectl get events` in that namespace may say why."
        super().__init__("start_failed", f"{what} stopped answering while the sandbox was being started.", hint)


class SetupFailed(Exception):
    """With the pod's own words."""


class SetupClient:
    """Any number may be under way at once."""

    def __init__(self, session: ExecSession, what: str) -> None:
        self._session, self._what = session, what
        self._numbers = itertools.count()
        self._waiting: dict[object, asyncio.Future[Json]] = {}
        self._hearing = asyncio.create_task(self._hear())

    @property
    def is_alive(self) -> bool:
        return not self._hearing.done()

    async def ask(self, name: str, *arguments: object, patience: float | None = PATIENCE) -> object:
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self._send(number, name, arguments)
            either: list[asyncio.Future[Json] | asyncio.Task[None]] = [answer, self._hearing]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[number]
        if not answer.done():
            self._hearing.cancel()
            raise PodLost(self._what)
        if "result" not in answer.result():
            raise SetupFailed(printable(str(answer.result().get("error")), 300))
        return answer.result()["result"]

    async def finish(self) -> None:
        """Its container then succeeds. If it is closed without this, that fails, and no later one starts."""
        await self._send(-1, "finish", ())
        await asyncio.wait([self._hearing], timeout=PATIENCE)

    async def close(self) -> None:
        self._hearing.cancel()
        await self._session.close()

    async def _send(self, number: int, name: str, arguments: object) -> None:
        await self._session.send(json.dumps([number, name, arguments]).encode() + b"\n")

    async def _hear(self) -> None:
        while (message := await self._session.hear()) is not None:
            if (answer := self._waiting.get(message.get("number"))) and not answer.done():
                answer.set_result(message)
