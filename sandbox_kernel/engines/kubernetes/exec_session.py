"""Running our scripts in a pod, through the API server's `exec`.

Each WebSocket message starts with the number of its channel. Our scripts send their messages on stderr, one line of
JSON each.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from ...aio import wait_at_most
from ...errors import SandboxError
from ...text import TailBuffer, printable
from .api import PODS, TIMEOUT, ClusterApi, Json

_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_CLOSABLE_PROTOCOL = "v5.channel.k8s.io"
_MAX_LINE_BYTES = 1 << 16
_READ_AND_RUN = "import json,sys;exec(json.loads(sys.stdin.buffer.readline()))"
"""Reads the script from stdin. The command travels in the URL, which has no room for a whole script."""


class ExecSession:
    """One script that runs in a container, and the WebSocket to it."""

    def __init__(self, client: Any, socket: Any) -> None:
        self.has_exited = False
        """True if the script's exit was reported. If the session ends without that, the connection was dropped."""
        self.stray_output = TailBuffer()
        """Text from the script or the cluster that was not a message."""
        self.on_output: Callable[[bytes], Awaitable[None]] | None = None
        self._client = client
        self._socket = socket
        self._stderr_buffer = b""

    @classmethod
    async def open(cls, api: ClusterApi, pod: str, container: str, program: str, pings: bool) -> "ExecSession":
        """Start a script, with the container's name as its one argument.

        Do not ask for `pings` if the script may leave its input unread: the answer to a ping would wait behind that
        input.
        """
        credentials = await asyncio.to_thread(api.credentials)
        aiohttp = await asyncio.to_thread(__import__, "aiohttp")
        query = [("container", container), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in ("python3", "-I", "-S", "-c", _READ_AND_RUN, container)]
        client = aiohttp.ClientSession()
        try:
            async with asyncio.timeout(TIMEOUT):
                socket = await client.ws_connect(
                    f"{api.url(PODS, pod, 'exec')}?{urlencode(query)}",
                    protocols=(_CLOSABLE_PROTOCOL, "v4.channel.k8s.io"),
                    headers=credentials.headers,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy or None,
                    heartbeat=TIMEOUT if pings else None,
                    timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
                )
            session = cls(client, socket)
            await session.send(json.dumps(program).encode() + b"\n")
        except BaseException as error:
            await client.close()
            if isinstance(error, aiohttp.WSServerHandshakeError):
                cause = "the account cannot use pods/exec" if error.status == 403 else f"exec got status {error.status}"
                raise api.refusal(error.status, cause) from None
            if isinstance(error, aiohttp.ClientError | OSError):
                raise api.unreachable(error) from None
            raise
        return session

    async def send(self, data: bytes) -> None:
        """Write to the script's stdin. A lost connection is reported by `next_message`, not here."""
        await self._send(bytes([_STDIN]) + data)

    async def end_input(self) -> bool:
        """Close the script's stdin. Return False if the cluster is too old to support that."""
        if self._socket.protocol != _CLOSABLE_PROTOCOL:
            return False
        await self._send(bytes([_CLOSE, _STDIN]))
        return True

    async def next_message(self) -> Json | None:
        """Return the script's next message, or None at the end. Meanwhile, pass its stdout to `on_output`."""
        while True:
            line, newline, rest = self._stderr_buffer.partition(b"\n")
            if newline or len(line) > _MAX_LINE_BYTES:
                self._stderr_buffer = rest
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(message := json.loads(line), dict):
                        return message
                self.stray_output.add(line + b"\n")
            elif not await self._receive():
                return None

    async def close(self) -> None:
        try:
            await wait_at_most(0.2, self._socket.close())
        finally:
            await self._client.close()

    async def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._socket.send_bytes(message)

    async def _receive(self) -> bool:
        """Handle one WebSocket message. Return False if no more will come."""
        message = await self._socket.receive()
        if message.type.name != "BINARY":
            return False
        channel = message.data[0] if message.data else None
        data = message.data[1:]
        if data and channel == _STDOUT and self.on_output:
            await self.on_output(data)
        elif channel == _STDERR:
            self._stderr_buffer += data
        elif data and channel == _STATUS:
            with contextlib.suppress(ValueError, AttributeError):
                status = json.loads(data)
                self.has_exited = status.get("status") == "Success" or status.get("reason") == "NonZeroExitCode"
                self.stray_output.add(str(status.get("message", "")).encode(errors="replace"))
            return False
        return True


class PodLost(SandboxError):
    """A pod stopped answering during a start."""

    def __init__(self, subject: str) -> None:
        hint = "Try again. `kubectl get events` in that namespace may say why."
        super().__init__("start_failed", f"{subject} stopped answering while the sandbox was being started.", hint)


class SetupFailed(Exception):
    """A call to `pod_scripts/setup_server.py` failed. The message is the script's."""


class SetupClient:
    """The gateway's end of `pod_scripts/setup_server.py`. Calls may run concurrently."""

    def __init__(self, session: ExecSession, subject: str) -> None:
        self._session = session
        self._subject = subject
        self._numbers = itertools.count()
        self._pending: dict[object, asyncio.Future[Json]] = {}
        self._reply_task = asyncio.create_task(self._read_replies())

    @property
    def is_alive(self) -> bool:
        return not self._reply_task.done()

    async def call(self, name: str, *arguments: object, timeout: float | None = TIMEOUT) -> object:
        """Call a function of the script and return its result. Raise SetupFailed, or PodLost if no reply comes."""
        number = next(self._numbers)
        reply = self._pending[number] = asyncio.get_running_loop().create_future()
        try:
            await self._send(number, name, arguments)
            either: list[asyncio.Future[Json] | asyncio.Task[None]] = [reply, self._reply_task]
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._pending[number]
        if not reply.done():
            self._reply_task.cancel()
            raise PodLost(self._subject)
        if "result" not in reply.result():
            raise SetupFailed(printable(str(reply.result().get("error")), 300))
        return reply.result()["result"]

    async def finish(self) -> None:
        """Let the container succeed, and close. After only a `close` it fails, and no later container starts."""
        await self._send(-1, "finish", ())
        await asyncio.wait([self._reply_task], timeout=TIMEOUT)
        await self.close()

    async def close(self) -> None:
        self._reply_task.cancel()
        await self._session.close()

    async def _send(self, number: int, name: str, arguments: object) -> None:
        await self._session.send(json.dumps([number, name, arguments]).encode() + b"\n")

    async def _read_replies(self) -> None:
        while (message := await self._session.next_message()) is not None:
            if (reply := self._pending.get(message.get("number"))) and not reply.done():
                reply.set_result(message)
