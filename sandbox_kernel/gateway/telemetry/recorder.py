"""Recording events. They are accepted without waiting, up to a rate limit, and written in batches in a thread."""

import asyncio
import itertools
import json
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ...aio import to_thread_uncancellable
from ...egress.scrub import Scrubber
from ...egress.vault import Vault
from ...errors import SandboxError
from ...store.history import EventRow, History, SandboxRow
from ...text import printable, wellformed

T = TypeVar("T")
BURST = 1000
PER_SECOND = 50
"""The rate limit is for each sandbox, kind and actor, so that a guest's flood drops none of the user's events."""
_REPORT_DROPS_SECONDS = 10.0
_PRUNE_EVERY = 5000
_MAX_UNWRITTEN = 20_000

log = logging.getLogger(__name__)

MAX_TEXT = 500
MAX_ITEMS = 20
MAX_BYTES = 1500
"""The limit on all the text in one event."""
_MAX_SECRET_BYTES = 1000
"""A longer secret is recognised by its start, since the text may have been cut already."""
_URL_PASSWORD = re.compile(rb"(://)[^/\s@]+@")


class EventSanitizer:
    """Makes one sandbox's events safe to store: removes secrets, and caps their size."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._scrubber = Scrubber(form[:_MAX_SECRET_BYTES] for form in secrets)
        self._bytes_left = 0

    def encode(self, details: Mapping[str, object]) -> str:
        self._bytes_left = MAX_BYTES
        kept: dict[str, object] = {}
        for key, value in itertools.islice(details.items(), MAX_ITEMS):
            if isinstance(value, list | tuple):
                items = [self._sanitize(item) for item in value[:MAX_ITEMS] if self._bytes_left > 0]
                kept[key] = items
                if len(items) < len(value):
                    kept[f"{key}_omitted"] = len(value) - len(items)
            else:
                kept[key] = self._sanitize(value)
        return json.dumps(kept, ensure_ascii=False)

    def _sanitize(self, value: object) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 1 << 63 and math.isfinite(value)):
            return value
        # Scrub before cutting, or the start of a secret could be left.
        data = self._scrubber.scrub(wellformed(str(value)[: MAX_TEXT + _MAX_SECRET_BYTES]).encode())
        data = _URL_PASSWORD.sub(lambda found: found[1] + b"*" * (len(found[0]) - 4) + b"@", data)
        shown = printable(data.decode(errors="replace"), MAX_TEXT, keep="\n\t").encode()
        fitting = shown[: max(0, self._bytes_left)]
        self._bytes_left -= len(fitting)
        text = fitting.decode(errors="ignore")
        return text if fitting == shown else f"{text}…"


@dataclass
class _TokenBucket:
    tokens: float = field(default_factory=lambda: BURST)
    filled_at: float = field(default_factory=time.monotonic)
    dropped: int = 0
    report_at: float = 0.0

    def take(self) -> bool:
        now = time.monotonic()
        self.tokens = min(BURST, self.tokens + (now - self.filled_at) * PER_SECOND)
        self.filled_at = now
        if self.tokens < 1:
            self.dropped += 1
            return False
        self.tokens -= 1
        return True


@dataclass(frozen=True)
class EventSource:
    """The sandbox that an event is about, and the vault whose secrets must not appear in it."""

    sandbox: str
    owner: str
    vault: Vault | None = None


_Pending = tuple[EventSource, str, float, str | None, Mapping[str, object]]


class EventRecorder:
    """Queues the events of all sandboxes, and writes them to the history."""

    def __init__(self, history: History) -> None:
        self.write_error: SandboxError | None = None
        """Why the last write failed, if it did."""
        self.written = asyncio.Event()
        """Set, and then replaced, when events have been written."""
        self._history = history
        self._pending: list[_Pending] = []
        self._buckets: defaultdict[tuple[EventSource, str, str | None], _TokenBucket] = defaultdict(_TokenBucket)
        self._until_prune = 0
        self._lock = asyncio.Lock()
        """Allows one thread at a time, or a guest's calls could take all of the gateway's threads."""

    @property
    def has_events(self) -> bool:
        return bool(self._pending) or any(bucket.dropped for bucket in self._buckets.values())

    def add(self, source: EventSource, kind: str, by: str | None, details: Mapping[str, object]) -> None:
        """Queue an event, or count it as dropped if it is over the rate limit."""
        if self._buckets[source, kind, by].take():
            self._pending.append((source, kind, time.time(), by, details))

    def report_drops(self, ending: EventSource | None = None) -> None:
        """Queue an event for each count of dropped events that is due. Those of the source `ending` are due now."""
        now = time.monotonic()
        for (source, kind, by), bucket in list(self._buckets.items()):
            if bucket.dropped and (source == ending or now >= bucket.report_at):
                details = {"limit": "events", "kind": kind, "dropped": bucket.dropped}
                self._pending.append((source, "limit-exceeded", time.time(), by, details))
                bucket.dropped = 0
                bucket.report_at = now + _REPORT_DROPS_SECONDS
            if now - bucket.filled_at > BURST / PER_SECOND and not bucket.dropped:
                del self._buckets[source, kind, by]

    async def read(self, work: Callable[[History], T]) -> T:
        """Run a query on the history in a thread."""
        async with self._lock:
            return await to_thread_uncancellable(work, self._history)

    async def write(self, sandboxes: Callable[[], list[SandboxRow]]) -> list[SandboxRow]:
        """Write the queued events and the sandboxes' rows, and return those rows. Do not cancel it.

        On an error, set `write_error`, keep the events for the next call and return no rows.
        """
        async with self._lock:
            self.report_drops()
            rows = sandboxes()
            pending = self._pending
            self._pending = []
            vaults = {source.vault for source, *_ in pending}
            secrets = {vault: vault.every_form() if vault else set() for vault in vaults}
            try:
                if rows or pending:
                    await asyncio.to_thread(self._write, rows, pending, secrets)
            except SandboxError as error:
                log.debug("Could not write %d events: %s", len(pending), error.message)
                self.write_error = error
                self._pending = (pending + self._pending)[:_MAX_UNWRITTEN]
                return []
            self.write_error = None
            if pending:
                self.written.set()
                self.written = asyncio.Event()
            return rows

    def _write(self, rows: list[SandboxRow], pending: list[_Pending], secrets: dict[Vault | None, set[bytes]]) -> None:
        sanitizers = {vault: EventSanitizer(forms) for vault, forms in secrets.items()}
        events = [
            EventRow(source.sandbox, kind, source.owner, round(at, 3), by, sanitizers[source.vault].encode(details))
            for source, kind, at, by, details in pending
        ]
        if self._until_prune <= 0:
            self._history.prune()
            self._until_prune = _PRUNE_EVERY
        self._history.write(rows, events)
        self._until_prune -= len(events)
