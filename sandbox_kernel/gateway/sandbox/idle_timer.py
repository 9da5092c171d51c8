"""The default lifetime, which ends a sandbox only once it has been unused for a while."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

IDLE_SECONDS = 600.0
_CHECKS = 10
"""How often, in one idle period, a sandbox is checked for work that no call is waiting for."""


class IdleTimer:
    """When one sandbox was last used, and whether it is being used now."""

    def __init__(self) -> None:
        self.idle_timeout: float | None = None
        """The seconds without use after which it ends. None unless it has the default lifetime."""
        self._last_used = time.time()
        self._users = 0
        self._not_before = 0.0

    @property
    def last_used(self) -> float:
        return time.time() if self._users else self._last_used

    @property
    def deadline(self) -> float | None:
        """When it ends unless it is used again."""
        return None if self.idle_timeout is None else max(self.last_used + self.idle_timeout, self._not_before)

    def touch(self) -> None:
        self._last_used = time.time()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Count the whole of the block as use."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.touch()

    def postpone(self, moment: float) -> None:
        """Have it last until then, even if it is not used."""
        self._not_before = moment

    async def until_idle(self, is_working: Callable[[], Awaitable[bool]]) -> None:
        """Return once the deadline has passed. `is_working` finds work that nothing reports, which counts as use."""
        while self.idle_timeout and (deadline := self.deadline) and (left := deadline - time.time()) > 0:
            await asyncio.sleep(min(left, self.idle_timeout / _CHECKS))
            if not self._users and await is_working():
                self.touch()
