"""Removing containers whose processes have all gone, which takes Docker far longer than it took to end them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

_MOST = 8
_threads = ThreadPoolExecutor(_MOST)
_going: set[Future[None]] = set()


def leave_going(remove: Callable[[], None]) -> None:
    """Blocks only if there are many already."""
    if len(_going) >= _MOST:
        remove()
    else:
        _going.add(removal := _threads.submit(remove))
        removal.add_done_callback(_forget)


def finish() -> None:
    """Blocks until those that were left going are over."""
    wait(_going.copy())


def _forget(removal: Future[None]) -> None:
    _going.discard(removal)
    removal.result()  # so that a failure is logged
