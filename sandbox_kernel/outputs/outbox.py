"""Decides which of a kernel's outputs go to Jupyter now, which wait, and which are dropped. There is no I/O here.

Outputs go at once while the budget lasts. After that they wait, in order, and these rules hold:

- An output that is cleared or replaced while it waits is left out, since no frontend would still show it.
- When too many wait, the oldest are dropped. So a flood loses its middle, and never its end.
- Waiting outputs are sent when their request ends, when the kernel asks for input, and when the output pauses.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from .budget import BURST, COST_PER_MESSAGE, OutputBudget, fills_tail
from .redraws import OutputGroup, RedrawEffect

Item = TypeVar("Item")


@dataclass
class QueuedOutput(Generic[Item]):
    item: Item
    type: str
    request: object
    size: int
    group: OutputGroup

    @property
    def cost(self) -> int:
        return self.size + COST_PER_MESSAGE


class Outbox(Generic[Item]):
    """The queue of one kernel's outputs. `on_cut` is called each time that an output is dropped."""

    def __init__(self, budget: OutputBudget, on_cut: Callable[[], None]) -> None:
        self._budget = budget
        self._on_cut = on_cut
        self._numbers = itertools.count()
        self._waiting: OrderedDict[int, QueuedOutput[Item]] = OrderedDict()
        self._waiting_cost = 0
        self._released: deque[QueuedOutput[Item]] = deque()
        """The outputs that were paid for from a reserve. They go before the rest."""
        self._oldest_at_last_tick: int | None = None
        self._is_flushing = False
        self._owes_last = False
        self.renew()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._released)

    def renew(self) -> None:
        """Restore the reserve for flushes, because the user has sent a request."""
        self._left_for_flushes = BURST
        self._is_redrawing = False

    def add(self, item: Item, type: str, request: object, size: int, effect: RedrawEffect) -> None:
        """Put an output at the end of the queue. Call `take` afterwards."""
        for group in effect.replaces:
            self._replace(group)
        number = next(self._numbers)
        entry = QueuedOutput(item, type, request, size, effect.group)
        self._waiting[number] = entry
        entry.group.held.add(number)
        self._waiting_cost += entry.cost
        while self._is_overfull():
            self._drop_oldest()

    def flush(self, is_last: bool) -> None:
        """Let every waiting output go. If `is_last`, the newest goes even when the reserve for flushes is spent."""
        self._is_flushing = True
        self._owes_last = is_last

    def tick(self) -> None:
        """Flush if no output has left the queue since the last tick. Half the reserve is kept for the cell's end."""
        oldest = next(iter(self._waiting), None)
        is_affordable = self._left_for_flushes - self._waiting_cost >= BURST // 2
        if oldest == self._oldest_at_last_tick and is_affordable and not self._is_flushing:
            self.flush(is_last=False)
        self._oldest_at_last_tick = oldest

    def take(self, is_behind: bool = False) -> QueuedOutput[Item] | None:
        """Return the next output that may go now, if any.

        `is_behind` says that many newer messages have already arrived. Frames of an animation then wait, since a newer
        frame may replace them, which saves filtering them.
        """
        if self._is_flushing and self._left_for_flushes <= 0:
            self._is_flushing = False
            if self._owes_last and self._waiting:
                while len(self._waiting) > 1:
                    self._drop_oldest()
                self._released.append(self._remove_oldest())
        if self._released:
            entry = self._released.popleft()
        elif not self._waiting:
            self._is_flushing = False
            return None
        elif self._is_flushing:
            entry = self._remove_oldest()
            self._left_for_flushes -= entry.cost
            self._budget.spend(entry.cost)
        elif not (is_behind and self._is_redrawing) and self._budget.admits_output(self._oldest().size):
            entry = self._remove_oldest()
        else:
            return None
        entry.group.sent += entry.cost
        return entry

    def charge(self, entry: QueuedOutput[Item], growth: int) -> None:
        """Count the bytes that the filter added to the output that was last taken."""
        entry.group.sent += growth
        self._budget.spend(growth)
        if self._is_flushing:
            self._left_for_flushes -= growth

    def _replace(self, group: OutputGroup) -> None:
        self._is_redrawing = True
        if not (group.is_capture and group.sent):
            for number in list(group.held):
                self._remove(number)
        self._budget.refund(group.sent)
        group.sent = 0

    def _is_overfull(self) -> bool:
        if not fills_tail(len(self._waiting) - 1, self._waiting_cost - self._oldest().cost):
            return False
        return self._waiting_cost > min(self._budget.left, self._left_for_flushes)

    def _drop_oldest(self) -> None:
        """Drop the oldest output. A result, an error or a capture's message is kept while its reserve lasts."""
        entry = self._remove_oldest()
        if entry.type in ("error", "execute_result"):
            is_kept = self._budget.admits("error", entry.size) or self._budget.owes(entry.request, entry.type)
        else:
            is_kept = entry.group.is_capture and self._budget.admits("capture", entry.size)
        if is_kept:
            self._released.append(entry)
        else:
            self._on_cut()

    def _oldest(self) -> QueuedOutput[Item]:
        return next(iter(self._waiting.values()))

    def _remove_oldest(self) -> QueuedOutput[Item]:
        return self._remove(next(iter(self._waiting)))

    def _remove(self, number: int) -> QueuedOutput[Item]:
        entry = self._waiting.pop(number)
        entry.group.held.remove(number)
        self._waiting_cost -= entry.cost
        return entry
