"""Background tasks with an owner, and waiting for one thing or another."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def to_thread_uncancellable(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the thread, so cleaning up cannot race it."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        work.exception()
        raise


async def to_thread_cancellable(
    stop: Callable[[], object], function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Like `to_thread_uncancellable`, but a cancellation first calls `stop`, which is to make the function end soon."""
    work = asyncio.ensure_future(to_thread_uncancellable(function, *args, **kwargs))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        stop()
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        raise


log = logging.getLogger(__name__)


class TaskSet:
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
    """See `run_until`."""


async def run_until(work: Awaitable[T], interruption: Awaitable[object]) -> T:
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


async def wait_any(*events: asyncio.Event) -> None:
    """Returns once any of them is set."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
