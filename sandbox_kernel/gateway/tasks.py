"""Background tasks with an owner, and waiting for one thing or another."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)


class Tasks:
    """An exception in one goes to `on_error`, so it ends its owner at most, and never the gateway."""

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_error = on_error or (lambda error: log.error("A background task failed", exc_info=error))

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def cancel(self) -> None:
        others = self._running - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others)

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


class Interrupted(Exception):
    """See `unless`."""


async def unless(work: Awaitable[T], interruption: Awaitable[object]) -> T:
    """The result of `work`. If the interruption comes first, `work` is cancelled and Interrupted raised."""
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        while not (working.done() and watching.done()):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait((working, watching))
        for task in (working, watching):
            if not task.cancelled():
                task.exception()
    if (current := asyncio.current_task()) and current.cancelling():
        raise asyncio.CancelledError
    if working.cancelled():
        raise Interrupted
    return working.result()


async def first(*events: asyncio.Event) -> None:
    """Returns once any of them is set."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
