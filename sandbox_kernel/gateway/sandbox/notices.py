"""The one way by which the gateway's notices reach the user: under a cell, with a call's reply, or in the status."""

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...text import printable
from ..relay import Relay

log = logging.getLogger(__name__)

_MAX_KEPT = 20


@dataclass(frozen=True, eq=False)
class Topic:
    """A kind of notice that a call can listen for."""

    limit: int | None = None
    """How many different notices one cell or one call gets. Set it where the guest can cause any number."""
    overflow: str = ""
    """The notice that takes the place of all those past the limit."""


CONNECTIONS = Topic(5, "More connections did not go through. `%sandbox net log` lists them.")
MASKED_FILES = Topic(12, "More files have their keys hidden. `%sandbox secrets list` names the keys.")
WORKSPACE_SYNC = Topic()
ABOUT_CODE = (CONNECTIONS, MASKED_FILES)
"""The topics that explain what running code has met. They go to whoever runs that code."""
FULL_DISKS = Topic()
"""Notices about a full disk or volume. They go to the notebook, and to the running commands or else the next one."""
FOR_COMMANDS = (*ABOUT_CODE, FULL_DISKS)


class _Audience:
    """One cell or call. It gets each notice of a limited topic once, up to the limit."""

    def __init__(self, deliver: Callable[[str], object], topics: tuple[Topic, ...]) -> None:
        self.topics = topics
        self._deliver = deliver
        self._delivered: defaultdict[Topic, set[str]] = defaultdict(set)

    def add(self, text: str, topic: Topic) -> None:
        if topic.limit is None:
            self._deliver(text)
            return
        delivered = self._delivered[topic]
        if text not in delivered and len(delivered) <= topic.limit:
            delivered.add(text)
            self._deliver(text if len(delivered) <= topic.limit else topic.overflow)


class Notices:
    """Routes one sandbox's notices. Their text may come from a guest, so it is made printable here."""

    def __init__(self, relay: Relay) -> None:
        self.kept: deque[str] = deque(maxlen=_MAX_KEPT)
        """The latest notices that the status and the reply to `destroy` repeat."""
        self._relay = relay
        self._calls: list[_Audience] = []
        self._for_next_command: list[str] = []
        self._cell = _Audience(relay.notify, ABOUT_CODE)
        self._cell_key: object = None

    def show(self, text: str, topic: Topic | None = None, *, keep: bool = False) -> None:
        """Show a notice under the running cell, or else under the next one. Also give it to the calls that listen.

        A notice about code that only a call is running does not go to the notebook. `keep` adds it to the status.
        """
        text = printable(text)
        if keep:
            self.keep(text)
        calls = [call for call in self._calls if topic in call.topics]
        if topic:
            for call in calls:
                call.add(text, topic)
        if topic is FULL_DISKS and not calls:
            self._for_next_command.append(text)
        if topic not in ABOUT_CODE:
            log.debug("Notice: %r", text)
            self._relay.notify(text)
        elif topic and (self._relay.execution or not calls):
            self._current_cell().add(text, topic)

    def keep(self, text: str) -> None:
        """Add a notice to the status, without showing it anywhere else."""
        if text not in self.kept:
            self.kept.append(text)

    def withdraw(self, text: str) -> None:
        """Take back a notice that is no longer true, from the status and from wherever it still waits."""
        text = printable(text)
        self._relay.withdraw(text)
        for texts in (self.kept, self._for_next_command):
            if text in texts:
                texts.remove(text)

    def show_to_next_command(self, texts: list[str]) -> None:
        """Show notices in the notebook and to the next command. They replace any that no command has taken yet."""
        self._for_next_command = list(texts)
        for text in texts:
            self.show(text)

    @contextlib.contextmanager
    def listening(self, deliver: Callable[[str], object], *topics: Topic) -> Iterator[None]:
        """Pass the notices of these topics to `deliver` during the block."""
        call = _Audience(deliver, topics)
        self._calls.append(call)
        while CONNECTIONS in topics and self._for_next_command:
            call.add(self._for_next_command.pop(0), CONNECTIONS)
        try:
            yield
        finally:
            self._calls.remove(call)

    def _current_cell(self) -> _Audience:
        """Return the audience of the running cell. The pause between two cells counts as a cell of its own."""
        key = self._relay.execution, self._relay.last_used
        if key != self._cell_key:
            self._cell_key = key
            self._cell = _Audience(self._relay.notify, ABOUT_CODE)
        return self._cell
