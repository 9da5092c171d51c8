"""Taking events in at once, within a rate, and writing them in batches off the loop."""

import asyncio
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ...aio import to_thread_uncancellable
from ...egress.scrub import Scrubber
from ...egress.vault import Vault
from ...errors import SandboxError
from ...store.history import EventRow, History, SandboxRow
from ...text import printable, wellformed

MAX_TEXT = 500
MAX_ITEMS = 20
MAX_BYTES = 1500
"""Of all the text in one event."""
_LONGEST_FORM = 1000
"""A longer secret is known by its start, since the text may have been cut already."""
_URL_PASSWORD = re.compile(rb"(://)[^/\s@]+@")


class EventSanitizer:
    """For the events of one sandbox."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._scrubber = Scrubber(form[:_LONGEST_FORM] for form in secrets)
        self._room = 0

    def encode(self, details: Mapping[str, object]) -> str:
        self._room = MAX_BYTES
        kept: dict[str, object] = {}
        for key, value in itertools.islice(details.items(), MAX_ITEMS):
            if isinstance(value, list | tuple):
                kept[key] = items = [self._plain(item) for item in value[:MAX_ITEMS] if self._room > 0]
                if len(items) < len(value):
                    kept[f"{key}_omitted"] = len(value) - len(items)
            else:
                kept[key] = self._plain(value)
        return json.dumps(kept, ensure_ascii=False)

    def _plain(self, value: object) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 1 << 63 and math.isfinite(value)):
            return value
        # Before it is cut, or the start of a secret would be left.
        data = self._scrubber.scrub(wellformed(str(value)[: MAX_TEXT + _LONGEST_FORM]).encode())
        data = _URL_PASSWORD.sub(lambda found: found[1] + b"*" * (len(found[0]) - 4) + b"@", data)
        shown = printable(data.decode(errors="replace"), MAX_TEXT, keep="\n\t").encode()
        fitting = shown[: max(0, self._room)]
        self._room -= len(fitting)
        return fitting.decode(errors="ignore") + "…" * (fitting != shown)


T = TypeVar("T")

BURST = 1000
PER_SECOND = 50
"""Both are for each kind and each actor in each sandbox, so that a guest's flood costs no event of the user's."""
_TELL_EVERY = 10.0
_TIDY_EVERY = 5000
_MAX_UNWRITTEN = 20_000


@dataclass
class _Bucket:
    tokens: float = field(default_factory=lambda: BURST)
    filled: float = field(default_factory=time.monotonic)
    dropped: int = 0
    tell_at: float = 0.0

    def take(self) -> bool:
        now = time.monotonic()
        self.tokens, self.filled = min(BURST, self.tokens + (now - self.filled) * PER_SECOND), now
        if self.tokens < 1:
            self.dropped += 1
            return False
        self.tokens -= 1
        return True


@dataclass(frozen=True)
class EventSource:
    sandbox: str
    owner: str
    vault: Vault | None = None


_Pending = tuple[EventSource, str, float, str | None, Mapping[str, object]]


class EventRecorder:
    def __init__(self, history: History) -> None:
        self.trouble: SandboxError | None = None
        """Why the last write failed."""
        self.written = asyncio.Event()
        """Set, and replaced, when events have been."""
        self._history = history
        self._pending: list[_Pending] = []
        self._buckets: dict[tuple[EventSource, str, str | None], _Bucket] = {}
        self._until_tidy = 0
        self._using = asyncio.Lock()
        """One thread at a time, or a guest's calls would take all the gateway's."""

    @property
    def has_events(self) -> bool:
        return bool(self._pending) or any(bucket.dropped for bucket in self._buckets.values())

    def add(self, source: EventSource, kind: str, by: str | None, details: Mapping[str, object]) -> None:
        if (bucket := self._buckets.get(key := (source, kind, by))) is None:
            bucket = self._buckets[key] = _Bucket()
        if bucket.take():
            self._pending.append((source, kind, time.time(), by, details))

    def tell_of_drops(self, ending: EventSource | None = None) -> None:
        now = time.monotonic()
        for (source, kind, by), bucket in list(self._buckets.items()):
            if bucket.dropped and (source == ending or now >= bucket.tell_at):
                details = {"limit": "events", "kind": kind, "dropped": bucket.dropped}
                self._pending.append((source, "limit-exceeded", time.time(), by, details))
                bucket.dropped, bucket.tell_at = 0, now + _TELL_EVERY
            if now - bucket.filled > BURST / PER_SECOND and not bucket.dropped:
                del self._buckets[source, kind, by]

    async def read(self, work: Callable[[History], T]) -> T:
        async with self._using:
            return await to_thread_uncancellable(work, self._history)

    async def write(self, sandboxes: Callable[[], list[SandboxRow]]) -> list[SandboxRow]:
        """Returns the rows that were written. On an error, the events wait for the next try. Do not cancel it."""
        async with self._using:
            self.tell_of_drops()
            rows, pending, self._pending = sandboxes(), self._pending, []
            vaults = {source.vault for source, *_ in pending}
            secrets = {vault: vault.every_form() if vault else set() for vault in vaults}
            try:
                if rows or pending:
                    await asyncio.to_thread(self._write, rows, pending, secrets)
            except SandboxError as error:
                self.trouble, self._pending = error, (pending + self._pending)[:_MAX_UNWRITTEN]
                return []
            self.trouble = None
            if pending:
                self.written.set()
                self.written = asyncio.Event()
            return rows

    def _write(self, rows: list[SandboxRow], pending: list[_Pending], secrets: dict[Vault | None, set[bytes]]) -> None:
        trimmers = {vault: EventSanitizer(forms) for vault, forms in secrets.items()}
        events = [
            EventRow(source.sandbox, kind, source.owner, round(at, 3), by, trimmers[source.vault].encode(details))
            for source, kind, at, by, details in pending
        ]
        if self._until_tidy <= 0:
            self._history.prune()
            self._until_tidy = _TIDY_EVERY
        self._history.write(rows, events)
        self._until_tidy -= len(events)
