"""What the SDK's classes are made of. Each method is written once, for asyncio, and `blocking` makes the other."""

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

_MAX_KEPT = 1 << 20


class OutputCallbacks:
    def __init__(self, stdout: OnText | None, stderr: OnText | None = None) -> None:
        self.is_live = bool(stdout or stderr)
        """Whether to ask for a stream, which leaves the output out of the reply."""
        self._callbacks = {"stdout": stdout, "stderr": stderr}
        self._kept = {name: HeadTailBuffer(_MAX_KEPT) for name in self._callbacks}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._callbacks}

    def __call__(self, event: Event) -> None:
        for name, callback in self._callbacks.items():
            if data := getattr(event, name):
                self._kept[name].add(data)
                if callback:
                    callback(self._decoders[name].decode(data))

    @property
    def stdout(self) -> str:
        return self._kept["stdout"].text()

    def complete(self, result: ExecResult) -> ExecResult:
        if self.is_live:
            result.stdout, result.stderr = self.stdout, self._kept["stderr"].text()
        return result


P = ParamSpec("P")
T = TypeVar("T")


class AsyncBase:
    def __init__(self, session: Session, id: str, name: str, is_own: bool) -> None:
        self.id, self.name = id, name
        self._session, self._is_own = session, is_own

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @classmethod
    async def _obtain(cls, operation: Operation[Any, Status], fields: dict[str, object], is_own: bool = True) -> Self:
        """The sandbox that the reply describes. It has a session of its own, which its life may be tied to."""
        session = Session()
        status = await session.invoke(operation, fields)
        return cls(session, status.id, status.name, is_own)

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
    def __init__(self, inner: AsyncBase) -> None:
        self.id, self.name = inner.id, inner.name
        self._inner: Any = inner

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Base, P], T]:
    @functools.wraps(method)
    def run(self: Base, /, *arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(method(self._inner, *arguments, **options))

    return run


def blocking_static(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """As `blocking`, for a static method."""

    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(function(*arguments, **options))

    return run


async def call_once(operation: Operation[Any, ReplyT], on_event: OnEvent | None = None, /, **fields: object) -> ReplyT:
    """A call that is about no sandbox."""
    with Session() as session:
        return await session.invoke(operation, fields, on_event)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of our own, so that it works where a loop is running already, as in a notebook."""
    loop, thread = _worker(os.getpid())
    if thread is threading.current_thread():
        work.close()
        raise RuntimeError("A Sandbox cannot be used from one of its own callbacks. Use AsyncSandbox for that.")
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _worker(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for each process, since a fork has no threads."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="sandbox-kernel", daemon=True)
    thread.start()
    return loop, thread


Timeout = float | str | None


HostPath = str | os.PathLike[str]
