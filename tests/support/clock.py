"""An event loop on a virtual clock, which makes tests of timing quick and repeatable.

Whenever every task is waiting, the clock jumps to the next timer. Work for a thread runs on the loop instead, one turn
later, so the order of events is always the same. Code that blocks on a real thread or process does not fit here.
"""

import asyncio
import selectors
import time
from unittest import mock

_WALL_CLOCK_LEAD = 600
"""Seconds by which `time.time` starts ahead, so that no file that a test writes is ever from the future."""


class Deadlock(Exception):
    """Every task is waiting, and no timer is set."""


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.elapsed = 0.0
        self.turn = 0
        self.waiting_for_turn = []

    def select(self, timeout=None):
        self.turn += 1
        due = [future for turn, future in self.waiting_for_turn if turn <= self.turn and not future.done()]
        self.waiting_for_turn = [entry for entry in self.waiting_for_turn if entry[0] > self.turn]
        for future in due:
            future.set_result(None)
        events = super().select(0)
        if not (events or due):
            if timeout is None and not self.waiting_for_turn:
                raise Deadlock
            self.elapsed += timeout or 0
        return events


class VirtualClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumps = _JumpingSelector()
        self._start = time.monotonic()
        self._wall_start = time.time() + _WALL_CLOCK_LEAD
        super().__init__(self._jumps)

    def time(self):
        return self._start + self._jumps.elapsed

    def run(self, work):
        """Run a coroutine. Meanwhile `time.monotonic` is this loop's clock, and `time.time` moves only with it."""
        with mock.patch.multiple(time, monotonic=self.time, time=lambda: self._wall_start + self._jumps.elapsed):
            return self.run_until_complete(work)

    def after_turns(self, count):
        """Return a future that is done once the loop has gone round so often. A task passes one await in each turn."""
        future = self.create_future()
        self._jumps.waiting_for_turn.append((self._jumps.turn + count, future))
        return future

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def call():
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(call)
        return future
