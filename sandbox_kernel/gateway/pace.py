"""Whether a box has run lately. What only its own code can change need not be looked at while it has not."""

import asyncio
import time
from collections.abc import Iterable

from ..engines.poller import POLLER, Watch

_DELAY = 0.1
_ACTIVE_FOR = 1.0
"""A look that comes sooner after a stir may have been too early."""
_NOISE = 0.001
_NOISE_A_SECOND = 0.0003
"""Seconds of CPU. An idle kernel's timers take about a quarter of that."""


class Pace:
    def __init__(self) -> None:
        self._stirred = self._read_at = time.monotonic()
        self._cpu_seconds = 0.0
        self._resting: set[asyncio.Event] = set()

    def stir(self) -> None:
        """It is about to run something, or has."""
        self._stirred = time.monotonic() + _ACTIVE_FOR
        while self._resting:  # not at once, when a quick cell would have to share the loop with them
            asyncio.get_running_loop().call_later(_DELAY, self._resting.pop().set)

    def note(self, cpu_seconds: float) -> None:
        """All that the box has used so far."""
        now = time.monotonic()
        if cpu_seconds - self._cpu_seconds > _NOISE + _NOISE_A_SECOND * (now - self._read_at):
            self.stir()
        self._cpu_seconds, self._read_at = cpu_seconds, now

    async def rest(self, looked: float, queue: str, spacing: float, alarms: Iterable[Watch] = ()) -> None:
        """Unless it has run since the moment `looked`, wait until it does, an alarm rings, or its turn comes."""
        if self._stirred < looked:
            self._resting.add(woken := asyncio.Event())
            try:
                with POLLER.stagger(queue, spacing) as seconds:
                    await POLLER.wait(alarms, woken, seconds)
            finally:
                self._resting.discard(woken)
