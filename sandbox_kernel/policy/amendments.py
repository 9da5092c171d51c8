"""What has been changed in one sandbox's rules since it was created. Methods raise ValueError for the user."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from .rules import Entry

MAX_ENTRIES = 5000
MAX_BY_A_GUEST = 1000
"""Less, so that it cannot use up the room that the user needs."""


@dataclass(frozen=True)
class Amendments:
    granted: tuple[Entry, ...] = ()
    revoked: tuple[Entry, ...] = ()
    """These act as deny rules, so that no later setting or broader grant brings them back."""
    locked: bool = False

    def granting(self, entries: Sequence[Entry]) -> "Amendments":
        return replace(self.restoring(entries), granted=_joined(self.granted, entries, MAX_ENTRIES))

    def restoring(self, entries: Sequence[Entry]) -> "Amendments":
        return replace(self, revoked=_without(self.revoked, entries))

    def revoking(self, entries: Sequence[Entry], most: int) -> "Amendments":
        return replace(self, granted=_without(self.granted, entries), revoked=_joined(self.revoked, entries, most))


def _joined(entries: Iterable[Entry], more: Iterable[Entry], most: int) -> tuple[Entry, ...]:
    joined = tuple(dict.fromkeys((*entries, *more)))
    if len(joined) > most:
        raise ValueError(f"a running sandbox takes {most} such rules at most; use a wildcard")
    return joined


def _without(entries: Iterable[Entry], others: Sequence[Entry]) -> tuple[Entry, ...]:
    return tuple(entry for entry in entries if entry not in others)
