"""What asyncio lacks for the gateway: work that a cancellation must wait for, and tasks with a long-lived owner."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)

_CONCURRENT_ITEMS = 4


class Interrupted(Exception):
    """Raised by `run_until` and `CancelScope` when they cut work short."""


async def uncancellable(work: Awaitable[T], on_cancel: Callable[[], object] | None = None) -> T:
    """Run `work` to its end. If the caller is cancelled meanwhile, raise the cancellation only then.

    `on_cancel` is called at the first cancellation, and should make the work end soon.
    """
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if on_cancel:
            on_cancel()
        await _wait_through_cancellation(future)
        raise


async def to_thread_uncancellable(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function in a thread. A cancellation waits for the thread, so that cleaning up cannot race with it."""
    return await uncancellable(asyncio.to_thread(function, *args, **kwargs))


async def to_thread_cancellable(
    stop: Callable[[], object], function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call a function in a thread. A cancellation calls `stop`, and then waits for the thread."""
    return await uncancellable(asyncio.to_thread(function, *args, **kwargs), stop)


async def run_until(work: Awaitable[T], interruption: Awaitable[object]) -> T:
    """Return the result of `work`. If `interruption` finishes first, cancel the work and raise Interrupted."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(interruption)
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        await _wait_through_cancellation(working, watching)
    if (current := asyncio.current_task()) and current.cancelling():
        raise asyncio.CancelledError
    if working.cancelled():
        raise Interrupted
    return working.result()


async def wait_at_most(seconds: float | None, work: Awaitable[object]) -> bool:
    """Wait for `work`, and cancel it after so many seconds. Return True if it finished in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work
            return True
    return False


async def wait_any(*events: asyncio.Event) -> None:
    """Wait until one of the events is set."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


async def for_each_concurrently(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Call `work` for each item, a few at once. The first failure cancels the rest, and is raised."""

    async def worker() -> None:
        for item in pending:
            await work(item)

    pending = iter(items)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_CONCURRENT_ITEMS):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _wait_through_cancellation(*futures: asyncio.Future[Any]) -> None:
    while not all(future.done() for future in futures):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(futures)
    for future in futures:
        if not future.cancelled():
            future.exception()  # or asyncio would log it as never retrieved


class CancelScope:
    """Lets one task cancel chosen blocks of another task's code, without ending that task."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._timeout: asyncio.Timeout | None = None

    def cancel(self) -> None:
        """Interrupt the active block, if there is one, and every later block."""
        self.is_cancelled = True
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    @contextlib.asynccontextmanager
    async def active(self) -> AsyncIterator[None]:
        """Run a block that `cancel` interrupts. The block then raises Interrupted."""
        if self.is_cancelled:
            raise Interrupted
        self._timeout = timeout = asyncio.timeout(None)
        try:
            async with timeout:
                yield
        except TimeoutError:
            if timeout.expired():
                raise Interrupted from None
            raise
        finally:
            self._timeout = None


class TaskSet:
    """Background tasks that belong to an object.

    `asyncio.TaskGroup` suits tasks that end with a block of code. These outlive the call that spawns them, and one
    that fails does not cancel the others: its exception goes to `on_error`, or to the log.
    """

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._on_error = on_error or (lambda error: log.error("A background task failed", exc_info=error))

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task. After `close`, it is cancelled before it begins, since nothing else would ever end it."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._is_closed:
            task.cancel()
        return task

    async def cancel(self) -> None:
        """Cancel all tasks but the caller's own, and wait until they have ended."""
        others = self._running - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others)

    async def close(self) -> None:
        """Cancel the tasks as `cancel` does, and also every task that is spawned later."""
        self._is_closed = True
        await self.cancel()

    async def finish(self) -> None:
        """Wait for the tasks that are running now."""
        if self._running:
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
