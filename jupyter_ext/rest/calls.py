"""The server's one session with the gateways."""

import asyncio
from typing import Any

from sandbox_kernel import client
from sandbox_kernel.api.operation import Operation, fields

from .root import Root

_KEPT_FOR = 3.0
"""Seconds that connections wait for the next call. An open one keeps its gateway from leaving."""


class Calls:
    def __init__(self) -> None:
        self._session = client.Session(reading_creates=False)
        self._closing: asyncio.TimerHandle | None = None

    async def invoke(
        self,
        operation: Operation[Any, Any],
        given: dict[str, Any],
        root: Root,
        on_event: client.OnEvent | None,
        feed: client.Feed | None,
    ) -> Any:
        for field in fields(operation.request):
            path = given.get(field.name, field.default)
            if field.is_host_path and isinstance(path, str) and "\0" not in path:  # the operation refuses any other
                confine = root.confine_spelled if field.is_spelled else root.confine
                given[field.name] = await asyncio.to_thread(confine, path)
        try:
            return await self._session.invoke(operation, given, on_event, feed)
        finally:
            if self._closing:
                self._closing.cancel()
            # This spares the connections that are in use, and the session opens others as it needs them.
            self._closing = asyncio.get_running_loop().call_later(_KEPT_FOR, self._session.close)
