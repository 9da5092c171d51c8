"""The three kinds of response: one JSON value, a stream of JSON values, or a file's bytes. Also each error's status."""

import asyncio
import codecs
import contextlib
import re
from typing import Any
from urllib.parse import quote

import msgspec
from tornado import web
from tornado.iostream import StreamClosedError

from sandbox_kernel.api.messages import Event
from sandbox_kernel.errors import SandboxError

JSON = "application/json"
BYTES = "application/octet-stream"
LINES = "application/jsonl"
EVENTS = "text/event-stream"

_FRAMES = {LINES: b"%b\n", "application/x-ndjson": b"%b\n", EVENTS: b"data: %b\n\n"}
_FIRST_KEEP_ALIVE_SECONDS = 2
_KEEP_ALIVE_SECONDS = 15
# JSON lets these through, but terminals act on the controls and some readers split lines at the separators.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")

_UNAVAILABLE = """
    bad_connection bad_folder bad_kernelspec bad_python bad_settings destroyed engine_unavailable gateway_failed
    gateway_lost image_missing kernel_failed limit_not_enforced missing_secret sandbox_busy sandbox_lost start_failed
    start_timeout store_failed store_too_new
"""
_STATUSES = {
    **dict.fromkeys(("guest_error", "not_text"), 400),
    **dict.fromkeys(("not_logged_in", "forbidden", "guest_link", "permission_denied", "protected", "read_only"), 403),
    **dict.fromkeys(("not_found", "unknown_route", "no_job", "no_request", "no_secret", "no_variable"), 404),
    **dict.fromkeys(("no_snapshot", "no_volume", "no_image"), 404),
    "wrong_method": 405,
    "too_large": 413,
    "bad_encoding": 415,
    "internal": 500,
    **dict.fromkeys(_UNAVAILABLE.split(), 503),
}
_BY_PREFIX = {"bad_": 400, "unknown_": 400, "no_such_": 404}
_CONFLICT = 409
"""The status of all other errors: the request was valid, but the current state does not allow it."""


def status_of(error: SandboxError) -> int:
    by_prefix = (status for prefix, status in _BY_PREFIX.items() if error.reason.startswith(prefix))
    return _STATUSES.get(error.reason) or next(by_prefix, _CONFLICT)


def encode(value: object) -> bytes:
    return _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), msgspec.json.encode(value))


def stream_type(accept: str) -> str | None:
    """Return the streamed media type that an Accept header prefers to plain JSON, or None."""
    weights = {}
    for entry in accept.lower().split(","):
        weight = re.search(r";\s*q=([01](\.[0-9]*)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    acceptable = (name for name, weight in weights.items() if weight and name in (JSON, *_FRAMES))
    best = max(acceptable, key=weights.__getitem__, default=JSON)
    return None if best == JSON else best


class Reply:
    """A response of one JSON value. The subclasses also answer so if they fail before sending anything.

    The handler calls `on_event` for each event, then either `succeed` or `fail`, and always `close`.
    """

    def __init__(self, handler: web.RequestHandler) -> None:
        self._handler = handler
        self._has_begun = False

    async def on_event(self, event: Event) -> None:
        """Send an event. This waits for the client, and so slows the guest to the client's pace."""

    async def succeed(self, result: object) -> None:
        self._write(result)

    async def fail(self, error: SandboxError) -> None:
        self._handler.set_status(status_of(error))
        self._write(error.to_json())

    def close(self) -> None:
        pass

    def _write(self, value: object) -> None:
        data = encode(value)
        self._handler.set_header("Content-Type", JSON)
        self._handler.set_header("Content-Length", len(data))
        self._handler.write(data)


class Stream(Reply):
    """A stream of events, and then the result or the error. Regular empty events keep proxies from timing out."""

    def __init__(self, handler: web.RequestHandler, media_type: str) -> None:
        super().__init__(handler)
        self._media_type = media_type
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self._sending = asyncio.Lock()  # of two flushes at once, tornado completes only the later
        self._keep_alive_task = asyncio.create_task(self._keep_alive())

    async def on_event(self, event: Event) -> None:
        line = msgspec.to_builtins(event, builtin_types=(bytes,))
        for name in self._decoders.keys() & line.keys():
            line[name] = self._decoders[name].decode(line[name])
        await self._send(line)

    async def succeed(self, result: object) -> None:
        await self._end({"result": result})

    async def fail(self, error: SandboxError) -> None:
        self.close()
        if self._has_begun:
            await self._end({"error": error.to_json()})
        else:
            await super().fail(error)

    def close(self) -> None:
        self._keep_alive_task.cancel()

    async def _end(self, last: dict[str, Any]) -> None:
        self.close()
        for name, decoder in self._decoders.items():
            if rest := decoder.decode(b"", final=True):
                await self._send({name: rest})
        await self._send(last)

    async def _keep_alive(self) -> None:
        await asyncio.sleep(_FIRST_KEEP_ALIVE_SECONDS)
        with contextlib.suppress(StreamClosedError):
            while True:
                await self._send({})
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)

    async def _send(self, line: dict[str, Any]) -> None:
        async with self._sending:
            if not self._has_begun:
                self._has_begun = True
                self._handler.set_header("Content-Type", self._media_type)
                self._handler.set_header("X-Accel-Buffering", "no")
            self._handler.write(_FRAMES[self._media_type] % encode(line))
            await self._handler.flush()


class Download(Reply):
    """A file's bytes. A failure midway breaks the connection, so that part of a file cannot look like all of it."""

    def __init__(self, handler: web.RequestHandler, path: str) -> None:
        super().__init__(handler)
        self._name = path.rstrip("/").rpartition("/")[2]
        self._size = 0
        self._last = b""
        """The last byte so far. It is sent only on success, since it tells the client that the file is complete."""

    async def on_event(self, event: Event) -> None:
        self._size = event.total or self._size
        if event.stdout:
            data = self._last + event.stdout[:-1]
            self._last = event.stdout[-1:]
            await self._send(data)

    async def succeed(self, result: object) -> None:
        await self._send(self._last)

    async def fail(self, error: SandboxError) -> None:
        if self._has_begun:
            connection: Any = self._handler.request.connection
            connection.close()
        else:
            await super().fail(error)

    async def _send(self, data: bytes) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._handler.set_header("Content-Type", BYTES)
            self._handler.set_header("Content-Length", self._size)
            self._handler.set_header("Content-Disposition", f"attachment; filename*=utf-8''{quote(self._name, '')}")
        self._handler.write(data)
        await self._handler.flush()
