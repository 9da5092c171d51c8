"""The one cap on a gateway's spares. Boxes come first, and notebooks' spare kernels have what is left."""

import asyncio
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .kernel_slot import WarmKernelSlot

_SAFE_FOR = 300
"""A notebook that was used so lately keeps its spare kernel. Or else many busy ones would take them in turns."""


class WarmBudget:
    def __init__(self) -> None:
        self.boxes = 0
        self.kernels: set[WarmKernelSlot] = set()
        self.starting = asyncio.Lock()
        """Spares start one at a time, so that they take one core at most."""

    def admits(self, cap: int) -> bool:
        """One more spare kernel. It may end another's for that."""
        self.trim(cap - 1, unused_since=time.monotonic() - _SAFE_FOR)
        return self.boxes + len(self.kernels) < cap

    def trim(self, cap: int, unused_since: float = float("inf")) -> None:
        for standby in sorted(self.kernels, key=lambda standby: standby.used):
            if self.boxes + len(self.kernels) > cap and standby.used < unused_since:
                standby.drop()
