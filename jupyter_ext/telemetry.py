"""Passing sandboxes' events to jupyter_events, and their metrics to Jupyter's /metrics.

Both are read from the stores that all gateways write, so this neither starts a gateway nor keeps one running.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from prometheus_client import REGISTRY
from prometheus_client.core import Metric

from sandbox_kernel.api.paths import RuntimePaths
from sandbox_kernel.api.telemetry import KINDS, MAX_PAGE, Events
from sandbox_kernel.client.metrics import SandboxCollector
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.store.history import EventFilter, History

SCHEMA_ID = "urn:sandbox-kernel:event:v1"
_POLL_SECONDS = 0.25


class MetricsExporter(SandboxCollector):
    """Adds the sandboxes' metrics to Jupyter's /metrics, which Jupyter authenticates."""

    def __init__(self, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        super().__init__()
        self._log = log
        self._last_error = ""

    def start(self) -> None:
        with contextlib.suppress(ValueError):  # another server in this process has registered them
            REGISTRY.register(self)

    def stop(self) -> None:
        with contextlib.suppress(KeyError):
            REGISTRY.unregister(self)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics, or none if the store cannot be read. Jupyter's own metrics must still be served."""
        try:
            yield from super().collect()
            self._last_error = ""
        except SandboxError as error:
            if error.message != self._last_error:
                self._log.warning("Sandboxes' metrics are left out. %s", error)
            self._last_error = error.message


def _field(title: str, *types: str) -> dict[str, Any]:
    return {"title": title, "type": list(types)}


_PROPERTIES = {
    "id": _field("Grows with each event", "integer"),
    "time": _field("Seconds since 1970", "number"),
    "kind": _field(f"What happened: {', '.join(KINDS)}, or a later release's kind", "string"),
    "sandbox": _field("The sandbox's id, unless a refused call reached none", "string", "null"),
    "name": _field("The sandbox's name", "string", "null"),
    "kernel_id": _field("Its kernel's id, if it has one", "string", "null"),
    "by": _field("user, guest or an agent's name, unless it was the gateway itself", "string", "null"),
    "details": _field("Depends on the kind. Its text may come from the sandbox, so escape it", "object"),
}
SCHEMA = {
    "$id": SCHEMA_ID,
    "version": "1",
    "title": "Sandbox event",
    "description": "Something that happened in one of the user's sandboxes.",
    "type": "object",
    "properties": _PROPERTIES,
    "required": list(_PROPERTIES),
}


class EventForwarder:
    """Polls the history for new events, and emits each to the server's event logger."""

    def __init__(self, event_logger: Any, log: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        event_logger.register_event_schema(SCHEMA)
        self._event_logger = event_logger
        self._log = log
        self._history = History(RuntimePaths.locate())
        self._filter = EventFilter(str(os.getuid()), since=datetime.now(UTC).timestamp())

    async def run(self) -> None:
        """Forward events until cancelled."""
        page = Events([], 0)
        last_error = None
        while True:
            if len(page.events) < MAX_PAGE:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                page = await asyncio.to_thread(self._history.read_events, self._filter, MAX_PAGE, page.cursor)
            except SandboxError as error:
                if error.message != last_error:
                    self._log.warning("Sandboxes' events are not being passed on. %s", error)
                page = Events([], page.cursor)
                last_error = error.message
            for event in page.events:
                moment = datetime.fromtimestamp(event.time, UTC)
                self._event_logger.emit(schema_id=SCHEMA_ID, data=msgspec.to_builtins(event), timestamp_override=moment)
                await asyncio.sleep(0)  # emitting validates the event, so let the server run during a flood
