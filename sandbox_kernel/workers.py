"""A thread pool for a gateway's blocking work, which never has more threads than it has needed at once.

From Python 3.12, the standard pool forgets an idle thread whenever a busy one takes the job that was meant for it.
Under steady use it can grow to its limit, and each thread costs memory. This pool counts the unfinished jobs instead.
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
    """A pool whose threads last as long as the process. asyncio requires the base class, which is otherwise unused."""

    def __init__(self, max_workers: int) -> None:
        super().__init__(max_workers)
        self._max_threads = max_workers
        self._threads_started = 0
        self._unfinished_jobs = 0
        self._count_lock = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with self._count_lock:
            if self._threads_started <= self._unfinished_jobs and self._threads_started < self._max_threads:
                threading.Thread(target=self._serve, daemon=True).start()
                self._threads_started += 1
            self._unfinished_jobs += 1
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        return future

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, future: Future[Any], work: Callable[[], Any]) -> None:
        """Run one job. Count it as finished before its result is set, since the caller may submit the next at once."""
        try:
            try:
                if not future.set_running_or_notify_cancel():
                    return
                result = work()
            finally:
                with self._count_lock:
                    self._unfinished_jobs -= 1
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the error's traceback holds this frame, and a cycle would keep descriptors open
        else:
            future.set_result(result)
