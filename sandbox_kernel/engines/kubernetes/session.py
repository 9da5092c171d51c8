"""One of our programs, running in a pod through the API server's `exec`.

Each WebSocket message begins with its channel's number. Our programs speak on stderr, a line of JSON at a time.
"""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from ...text import Tail
from .api import PATIENCE, PODS, Api, Json

_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_CAN_CLOSE = "v5.channel.k8s.io"
_LONGEST_LINE = 1 << 16
_READ_AND_RUN = "import json,sys;exec(json.loads(sys.stdin.buffer.readline()))"
"""A command travels in the URL, which has no room for a program."""


class Session:
    def __init__(self, client: Any, socket: Any) -> None:
        self.has_exited = False
        """If not, and there is no more to hear, then the connection was dropped."""
        self.noise = Tail()
        """What the program or the cluster said besides messages."""
        self.on_output: Callable[[bytes], Awaitable[None]] | None = None
        self._client, self._socket = client, socket
        self._lines = b""

    @classmethod
    async def open(cls, api: Api, pod: str, container: str, program: str, pings: bool) -> "Session":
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
