"""Threads count against the limit on processes. A few are kept ready, so that an interrupt works at that limit."""

from __future__ import annotations

import threading
from collections.abc import Callable

_SPARES = 6
_WARM = 3
"""More are kept for a moment after use, since starting one takes a tenth of a short command's time."""
_WARM_SECONDS = 2
_spares: list[_Worker] = []
_warm: list[_Worker] = []


class _Worker:
    def __init__(self, work: Callable[[], object] | None) -> None:
        """With no work, it is a spare."""
        self._work, self._given = work, threading.Lock()
        self._given.acquire()
        threading.Thread(target=self._serve if work else self._stand_by, daemon=True).start()

    def give(self, work: Callable[[], object]) -> None:
        self._work = work
        self._given.release()

    def _do(self) -> None:
        work, self._work = self._work, None
        assert work
        work()

    def _serve(self) -> None:
        self._do()
        while len(_warm) < _WARM:
            _warm.append(self)
            if not self._given.acquire(timeout=_WARM_SECONDS):
                try:
                    _warm.remove(self)
                    return
                except ValueError:  # it has just been taken
                    self._given.acquire()
            self._do()

    def _stand_by(self) -> None:
        while True:
            _spares.append(self)
            self._given.acquire()
            self._do()


def keep_spares() -> None:
    for _ in range(_SPARES):
        _Worker(None)


def in_background(function: Callable[..., object], *arguments: object) -> None:
    """Raises RuntimeError if there is no thread to be had."""

    def work() -> None:
        function(*arguments)

    if not _give(_warm, work):
        try:
            _Worker(work)
        except RuntimeError:
            if not _give(_spares, work):
                raise


def _give(idle: list[_Worker], work: Callable[[], object]) -> bool:
    try:
        idle.pop().give(work)
    except IndexError:
        return False
    return True
