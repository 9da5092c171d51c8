"""The base of the SDK's classes.

Each method is written once, as a coroutine. `blocking` and `blocking_static` make its blocking twin, which runs on one
background thread for each process. The methods' docstrings become the SDK's reference, so write them in Markdown.
"""

import asyncio
import codecs
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ..api.commands import ExecResult
from ..api.lifecycle import Status
from ..api.messages import Event
from ..api.operation import Operation, ReplyT
from ..client import Feed, OnEvent, Session
from ..text import HeadTailBuffer

OnText = Callable[[str], object]

_MAX_KEPT_BYTES = 1 << 20

P = ParamSpec("P")
T = TypeVar("T")

Timeout = float | str | None

HostPath = str | os.PathLike[str]


class OutputCallbacks:
    """An event handler that passes output to the caller's callbacks as it arrives, and keeps it for the result."""

    def __init__(self, stdout: OnText | None, stderr: OnText | None = None) -> None:
        self.is_live = bool(stdout or stderr)
        """True if the call should ask for a stream. A streamed reply holds no output."""
        self._callbacks = {"stdout": stdout, "stderr": stderr}
        self._buffers = {name: HeadTailBuffer(_MAX_KEPT_BYTES) for name in self._callbacks}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._callbacks}

    def __call__(self, event: Event) -> None:
        for name, callback in self._callbacks.items():
            if data := getattr(event, name):
                self._buffers[name].add(data)
                if callback:
                    callback(self._decoders[name].decode(data))

    @property
    def stdout(self) -> str:
        return self._buffers["stdout"].text()

    def complete(self, result: ExecResult) -> ExecResult:
        """Put the streamed output into `result`, and return it."""
        if self.is_live:
            result.stdout = self.stdout
            result.stderr = self._buffers["stderr"].text()
        return result


class AsyncBase:
    """The base of `AsyncSandbox` and of its groups of methods."""

    def __init__(self, session: Session, id: str, name: str, is_owner: bool) -> None:
        """If `is_owner` is true, leaving a `with` block destroys the sandbox."""
        self.id = id
        """The sandbox's id."""
        self.name = name
        """The sandbox's name."""
        self._session = session
        self._is_owner = is_owner

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @classmethod
    async def _from_status(
        cls, operation: Operation[Any, Status], fields: dict[str, object], is_owner: bool = True
    ) -> Self:
        """Call an operation that returns a sandbox's status, and return an object for that sandbox.

        The object gets its own session, because a sandbox whose lifetime is `connection` ends with that session.
        """
        session = Session()
        status = await session.invoke(operation, fields)
        return cls(session, status.id, status.name, is_owner)

    async def _call(
        self,
        operation: Operation[Any, ReplyT],
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
        /,
        **fields: object,
    ) -> ReplyT:
        return await self._session.invoke(operation, {**fields, "sandbox": self.id}, on_event, feed)


class Base:
    """The base of `Sandbox` and of its groups of methods. It wraps an `AsyncSandbox`."""

    def __init__(self, inner: AsyncBase) -> None:
        self.id = inner.id
        self.name = inner.name
        self._inner: Any = inner

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Base, P], T]:
    """Make a blocking method from an async one."""

    @functools.wraps(method)
    def run(self: Base, /, *arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(method(self._inner, *arguments, **options))

    return run


def blocking_static(function: Callable[P, Coroutine[Any, Any, T]]) -> "staticmethod[P, T]":
    """Make a blocking static method from an async one."""

    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(function(*arguments, **options))

    return staticmethod(run)


def documented_as(original: object) -> Callable[[T], T]:
    """Give a blocking method that is written by hand the docstring of its async twin."""

    def decorate(method: T) -> T:
        method.__doc__ = original.__doc__
        return method

    return decorate


async def call_once(operation: Operation[Any, ReplyT], on_event: OnEvent | None = None, /, **fields: object) -> ReplyT:
    """Call an operation that needs no sandbox, in a temporary session."""
    with Session() as session:
        return await session.invoke(operation, fields, on_event)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine and wait for its result. Cancel it if the wait is interrupted.

    It runs on a background thread, so this also works where an event loop is running, as in a notebook.
    """
    loop, thread = _background_loop(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise RuntimeError("A Sandbox cannot be used from one of its own callbacks. Use AsyncSandbox for that.")
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _background_loop(pid: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Start the background loop.

    It is cached by process id, because a forked child has none of its parent's threads.
    """
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="sandbox-kernel", daemon=True)
    thread.start()
    return loop, thread
