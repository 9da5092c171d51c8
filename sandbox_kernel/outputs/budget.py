"""Limits on how much a kernel may publish, since Jupyter keeps all of it in memory while no browser is connected."""

from collections import deque
from collections.abc import Callable

from ..text import format_size

BURST = 128 << 20
"""The allowance in bytes for output that is still shown."""
REDRAW_BURST = 256 << 20
"""The allowance for output that has been cleared or replaced. Past it, frames of an animation are skipped."""
REFILL_PER_SECOND = 64 << 10
"""How fast each allowance refills. That is enough for tqdm's widget, which sends thirty messages a second."""
COST_PER_MESSAGE = 1024
RESERVE = 4 << 20
"""The size of each of three reserves: for errors and results, for statuses and replies, and for Output widgets."""
MAX_MESSAGES = (2 * BURST + REDRAW_BURST + 3 * RESERVE) // COST_PER_MESSAGE

NOTICE = (
    f"Output was cut: a cell may show {format_size(BURST)}, counting 1KiB more for each message. "
    "The cell goes on running, and its last output will be shown. Write large results to a file."
)


def fills_tail(count: int, size: int) -> bool:
    """Return whether the newest `count` messages, of `size` bytes in all, are enough to keep as a flood's end."""
    return (count >= 8 and size >= 1 << 20) or size >= 32 << 20


class OutputBudget:
    """What is left of one kernel's allowances and reserves."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._requests: deque[tuple[str, set[str]]] = deque(maxlen=100)
        self.renew()

    def renew(self, request: str | None = None) -> None:
        """Restore every allowance, because the user sent a message and so is there to receive output.

        `request` is that message's id, for `owes`.
        """
        self.left: float = BURST
        self._left_for_redraws: float = REDRAW_BURST
        self._reserves = {"error": RESERVE, "status": RESERVE, "capture": RESERVE}
        self._checked = self._clock()
        if request:
            self._requests.append((request, set()))

    def owes(self, request: object, ending: str) -> bool:
        """Return True once for each kind of `ending` of a recent request.

        That message passes whatever the budget, so that no flood can hide a failure or the end of a cell.
        """
        for id, given in self._requests:
            if id == request and ending not in given:
                given.add(ending)
                return True
        return False

    def spend(self, cost: int) -> None:
        """Count output that was sent without a call to `admits`."""
        self.left = max(0, self.left - cost)

    def refund(self, cost: int) -> None:
        """Count output as cleared or replaced, and no longer as shown."""
        cost = min(cost, BURST)
        self.left = min(BURST, self.left + cost)
        self._left_for_redraws -= cost

    def admits_output(self, size: int) -> bool:
        """Do what `admits` does, but use no reserve, and refuse while the allowance for redraws is overdrawn."""
        self._refill()
        return self._left_for_redraws >= 0 and self.admits("", size)

    def admits(self, type: str, size: int) -> bool:
        """Count a message and return True if it fits in the allowance, or else in the reserve for its type."""
        self._refill()
        cost = size + COST_PER_MESSAGE
        if cost <= self.left:
            self.left -= cost
            return True
        # The last message may overdraw a reserve, so that an error of any size gets through.
        if self._reserves.get(type, 0) > 0:
            self._reserves[type] -= cost
            return True
        return False

    def _refill(self) -> None:
        now = self._clock()
        refill = (now - self._checked) * REFILL_PER_SECOND
        self._checked = now
        self.left = min(BURST, self.left + refill)
        self._left_for_redraws = min(REDRAW_BURST, self._left_for_redraws + refill)
