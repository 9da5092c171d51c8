"""Threads count against the limit on processes. A few are kept ready, so that an interrupt works at that limit."""

from __future__ import annotations

import threading
from collections.abc import Callable

_SPARES = 6
_idle: list[_Spare] = []


class _Spare:
    def __init__(self) -> None:
        self._work: Callable[[], object] = lambda: None
        self._given = threading.Semaphore(0)
        threading.Thread(target=self._serve, daemon=True).start()

    def give(self, work: Callable[[], object]) -> None:
        self._work = work
        self._given.release()

    def _serve(self) -> None:
        while True:
            _idle.append(self)
            self._given.acquire()
            self._work()


def keep_spares() -> None:
    for _ in range(_SPARES):
        _Spare()


def in_background(function: Callable[..., object], *arguments: object) -> None:
    """Raises RuntimeError if there is no thread to be had."""
    try:
        threading.Thread(target=function, args=arguments, daemon=True).start()
    except RuntimeError as refusal:
        try:
            _idle.pop().give(lambda: function(*arguments))
        except IndexError:
            raise refusal from None
