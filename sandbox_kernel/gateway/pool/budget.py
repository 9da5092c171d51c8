"""The one cap on a gateway's warm boxes and warm kernels. Boxes come first, and kernels get what is left."""

import asyncio
import math
import time
from typing import Protocol

_SAFE_FOR = 300
"""Seconds after its last use for which a notebook keeps its warm kernel, so that busy ones do not take turns."""


class KernelHolder(Protocol):
    """A sandbox that has a warm kernel."""

    last_used: float

    @property
    def memory(self) -> int: ...

    def drop(self) -> None: ...


class WarmBudget:
    def __init__(self) -> None:
        self.boxes = 0
        self.kernels: set[KernelHolder] = set()
        self.starting = asyncio.Lock()
        """Warm boxes and kernels start one at a time, so that they take one core at most."""

    def admits(self, cap: int) -> bool:
        """Return True if one more warm kernel fits. That of a notebook which has long been idle may be ended for it."""
        self.trim(cap - 1, unused_since=time.monotonic() - _SAFE_FOR)
        return self.boxes + len(self.kernels) < cap

    def trim(self, cap: int, unused_since: float = math.inf) -> None:
        """End warm kernels, the least recently used first, until the total is within the cap."""
        for holder in sorted(self.kernels, key=lambda holder: holder.last_used):
            if self.boxes + len(self.kernels) > cap and holder.last_used < unused_since:
                holder.drop()
