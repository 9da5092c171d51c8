"""Threads for a gateway's blocking work.

From Python 3.12 the standard pool forgets an idle thread whenever a busy one takes the job that was meant for it. Under
steady use it so grows to its limit. This one counts the jobs instead.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    """As many as have been needed at once. They last as long as the process. asyncio insists on the base class."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._most, self._started, self._unfinished = most, 0, 0
        self._counting = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._counting:
            if self._started <= self._unfinished and self._started < self._most:
                threading.Thread(target=self._serve, daemon=True).start()
                self._started += 1
            self._unfinished += 1
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        return future

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, future: Future[Any], work: Callable[[], Any]) -> None:
        """It counts as finished before its caller hears, who may have the next job ready."""
        try:
            try:
                if not future.set_running_or_notify_cancel():
                    return
                result = work()
            finally:
                with self._counting:
                    self._unfinished -= 1
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the error's traceback holds this frame, and a cycle would keep descriptors open
        else:
            future.set_result(result)
