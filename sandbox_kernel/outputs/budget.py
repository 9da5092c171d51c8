"""How much a kernel may publish. Jupyter keeps all of it in memory while no browser is connected."""

from collections import deque
from collections.abc import Callable

from ..text import format_size

BURST = 128 << 20
REFILL_PER_SECOND = 64 << 10
"""Enough for a progress bar to run for ever: tqdm's widget sends thirty messages a second."""
COST_PER_MESSAGE = 1024
RESERVE = 4 << 20
"""Kept for errors, and as much again for statuses and replies."""
MAX_MESSAGES = (BURST + 2 * RESERVE) // COST_PER_MESSAGE

NOTICE = (
    f"Output was cut: a cell may show {format_size(BURST)}, counting 1KiB more for each message. "
    "The cell goes on running. Write large results to a file."
)


class Budget:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._requests: deque[tuple[str, set[str]]] = deque(maxlen=100)
        self.renew()

    def renew(self, request: str | None = None) -> None:
        """The user sent something, so somebody is there to take the output."""
        self._left: float = BURST
        self._reserves = {"error": RESERVE, "status": RESERVE}
        self._checked = self._clock()
        if request:
            self._requests.append((request, set()))

    def owes(self, request: object, ending: str) -> bool:
        """True once for each way in which a request ends, so that no flood can hide a failure or the end of a cell."""
        for id, given in self._requests:
            if id == request and ending not in given:
                given.add(ending)
                return True
        return False

    def admits(self, type: str, size: int) -> bool:
        now = self._clock()
        self._left = min(BURST, self._left + (now - self._checked) * REFILL_PER_SECOND)
        self._checked = now
        cost = size + COST_PER_MESSAGE
        if cost <= self._left:
            self._left -= cost
            return True
        # The last one may overdraw it, so an error gets through whatever its size.
        if self._reserves.get(type, 0) > 0:
            self._reserves[type] -= cost
            return True
        return False
