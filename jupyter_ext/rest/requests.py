"""Reading a request: its body, and an operation's fields from its path, query and body.

The operation itself then checks the fields.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec
from tornado.httputil import HTTPHeaders

from sandbox_kernel.aio import wait_at_most
from sandbox_kernel.api import messages as m
from sandbox_kernel.api.lifecycle import UNTIL_DISCONNECT
from sandbox_kernel.api.operation import MAX_REQUEST_BYTES, FieldInfo, fields, too_large
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.text import quoted
from sandbox_kernel.wire.filenames import escape_filename, unescape_filename

from .routes import Route

_LINGER_SECONDS = 5

# JupyterLab adds the time to each URL as a bare number, to get past caches.
_JUPYTER_ARGUMENTS = re.compile(r"token|_xsrf|no_track_activity|[0-9]{13,}")
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")


class RequestBody:
    """A request's body, read from the client no faster than it is used."""

    def __init__(self, headers: HTTPHeaders) -> None:
        self._headers = headers
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(8)
        self._is_reading = True
        self.arrived = asyncio.Event()
        """Set once the whole body has arrived. It is never set if the client disconnects first."""

    async def add(self, chunk: bytes) -> None:
        if self._is_reading and chunk:
            await self._chunks.put(chunk)

    async def end(self) -> None:
        self.arrived.set()
        if self._is_reading:
            await self._chunks.put(b"")

    def check(self) -> None:
        """Refuse a compressed or partial body, which would corrupt a file if it were taken as plain bytes."""
        if (coding := self._headers.get("Content-Encoding", "identity")).lower() != "identity":
            raise SandboxError("bad_encoding", f"The body is encoded with {quoted(coding)}.", "Send it as it is.")
        if "Content-Range" in self._headers:
            raise SandboxError("bad_request", "A body cannot be sent in ranges.", "Send it whole.")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._chunks.get():
            yield chunk

    async def whole(self) -> bytes:
        data = bytearray()
        async for chunk in self:
            data += chunk
            if len(data) > MAX_REQUEST_BYTES:
                raise too_large()
        return bytes(data)

    def discard(self) -> None:
        self._is_reading = False
        while not self._chunks.empty():
            self._chunks.get_nowait()

    async def linger(self) -> None:
        """Wait briefly for the rest of the body, and drop it.

        Closing while the client still sends would reset the connection, and the client might never see the response.
        """
        self.discard()
        await wait_at_most(_LINGER_SECONDS, self.arrived.wait())


def read_fields(
    route: Route, in_path: Mapping[str, str], query: Mapping[str, Sequence[bytes]], body: bytes
) -> dict[str, Any]:
    """Return the operation's fields. `in_path` holds those from the URL's path, still percent-encoded."""
    given = _from_query(route, query)
    if route.takes_json and given:
        message = f"{quoted(next(iter(given)))} is in the URL's query."
        raise SandboxError("bad_request", message, f"A {route.method} takes its arguments as JSON, in the body.")
    if body and route.method != "GET":
        try:
            given |= msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise route.operation.refusal(error) from None
    for name in given:
        if name not in route.argument_fields:
            raise _unknown_field(route, name)
    if "lifetime" in route.argument_fields and given.get("lifetime") == UNTIL_DISCONNECT:
        raise SandboxError(
            "bad_request",
            "A lifetime of `connection` has no meaning over REST, where each request stands alone.",
            "Give a time such as 1h, and extend it as needed.",
        )
    is_by_folder = "sandbox" not in in_path and issubclass(route.operation.request, m.HistoricalRequest)
    if is_by_folder and given.get("folder") is None:
        given["folder"] = "."
    for field in fields(route.operation.request):
        if field.name in in_path:
            text = _text(field, unquote_to_bytes(in_path[field.name].encode("latin-1")))
            given[field.name] = _value(field, text) if field.kind == "integer" else text
    return given


def _from_query(route: Route, query: Mapping[str, Sequence[bytes]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, values in query.items():
        if _JUPYTER_ARGUMENTS.fullmatch(name):
            continue
        name = "paths" if (route.operation.name, name) == ("diff", "path") else name
        if name not in route.argument_fields:
            raise _unknown_field(route, name)
        field = route.argument_fields[name]
        texts = [_text(field, value) for value in values]
        if field.kind == "texts":
            given.setdefault(name, []).extend(texts)
        elif texts[1:]:
            raise route.operation.refusal(ValueError(f"`{name}` is given more than once"))
        else:
            given[name] = _value(field, texts[0])
    return given


def _value(field: FieldInfo, text: str) -> object:
    """Parse a boolean or a number. Anything else stays text, for the operation to refuse with its own message."""
    is_literal = field.kind != "text" and _LITERAL.fullmatch(text.lower())
    return msgspec.json.decode(text.lower()) if is_literal else text


def _text(field: FieldInfo, data: bytes) -> str:
    if field.is_spelled:  # a file's name may come as raw bytes, or escaped as `ls` shows it
        return escape_filename(unescape_filename(data.decode(errors="surrogateescape")))
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise SandboxError(
            "bad_request", "A part of the URL is not valid UTF-8.", "Encode it as UTF-8, and percent-encode that."
        ) from None


def _unknown_field(route: Route, name: str) -> SandboxError:
    error = route.operation.unknown_field(name)
    is_in_url = name in route.in_path.values()
    return SandboxError(error.reason, error.message, "It is in the URL's path already.") if is_in_url else error
