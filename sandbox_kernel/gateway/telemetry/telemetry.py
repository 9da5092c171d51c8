"""What the rest of the gateway tells this package. With no quota, nothing here makes a start wait."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence

from ...aio import TaskSet
from ...api.paths import RuntimePaths
from ...api.telemetry import UsageAmounts
from ...engines import Progress
from ...errors import SandboxError
from ...planning import Plan
from ...policy.access import Principal
from ...policy.network import Denial
from ...policy.quotas import Quota, QuotaStatus
from ...store.history import NO_SANDBOX, History, SandboxRow
from ...store.snapshots.store import SnapshotStore
from .. import logs
from ..box.boot import RunningBox
from ..monitor.disk import DiskMeter
from ..network.network import Network
from ..sandbox.feature import Feature
from ..sandbox.sandbox import Sandbox
from .recorder import EventRecorder, EventSource
from .usage import INTERVAL, UsageAccount


class MetricCounters:
    """Counters by name and label. A label is always a word from this source, and never a guest's or a user's text."""

    def __init__(self) -> None:
        self.unwritten: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.has_news = asyncio.Event()

    def add(self, name: str, label: object = "", amount: float = 1) -> None:
        if amount > 0:
            self.unwritten[name, str(label)] += amount
            self.has_news.set()

    def add_event(self, kind: str, details: Mapping[str, object]) -> None:
        """Count an event, even one that the recorder drops."""
        if kind == "permission-violated":
            self.add("denials", details.get("reason", "forbidden"))
        elif kind == "limit-exceeded":
            times = details.get("times")
            self.add("limits_exceeded", details["limit"], times if isinstance(times, int) else 1)

    def add_use(self, earlier: UsageAmounts, now: UsageAmounts) -> None:
        self.add("cpu_seconds", "", now.cpu_seconds - earlier.cpu_seconds)
        self.add("network_bytes", "sent", now.sent - earlier.sent)
        self.add("network_bytes", "received", now.received - earlier.received)


_BATCH = 0.25
_SAVE_EVERY = 5.0
"""Where there is no quota and no event."""
_WALK_EVERY = 30.0


class Telemetry:
    """One for each gateway."""

    def __init__(self, places: RuntimePaths, snapshot_store: SnapshotStore) -> None:
        self._snapshot_store = snapshot_store
        self._history = History(places)
        self.recorder = EventRecorder(self._history)
        self.counts = MetricCounters()
        self.accounts: dict[str, UsageAccount] = {}
        """By id. One stays until its end has been written."""
        self._workspaces = places.state / "workspaces"
        self._tasks = TaskSet()
        self._rounds: asyncio.Task[None] | None = None
        self._batch: asyncio.Task[None] | None = None
        self._kept, self._walked = 0, -math.inf
        self._walking = asyncio.Lock()
        self._rows: dict[str, SandboxRow] = {}
        self._saved: dict[str, int] = {}
        """Each sandbox's traffic, as it was last written."""

    def record_refusal(self, principal: Principal, sandbox: Sandbox | None, message: str) -> None:
        if sandbox:
            sandbox.record("permission-violated", by=principal.label, reason="forbidden", message=message)
        elif principal.agent:
            details = {"reason": "forbidden", "message": message}
            self.add_event(EventSource(NO_SANDBOX, principal.owner), "permission-violated", principal.agent, details)

    async def admit(self, account: UsageAccount, quotas: Sequence[Quota]) -> None:
        """Raise SandboxError if a quota allows no new box for this account."""
        quota_statuses = await self.quota_statuses(account.source.owner, quotas)
        for standing in quota_statuses:
            # One that has run may again, since only so can its files be deleted.
            if not standing.left and not (standing.quota.name == "storage" and account.sampler):
                report(account, standing)
                raise standing.refusal()
        ration_egress(account, quota_statuses, self._saved.get(account.source.sandbox, 0))

    def start_rounds(self) -> None:
        """Save usage and enforce quotas regularly, for as long as there are accounts."""
        if self._rounds is None or self._rounds.done():
            self._rounds = self._tasks.spawn(self._go_round())

    async def save(self) -> None:
        """Write all that is known. A failure is left in `recorder.trouble`."""
        await asyncio.shield(self._tasks.spawn(self._save()))

    async def quota_statuses(self, owner: str, quotas: Sequence[Quota], fresh: bool = True) -> list[QuotaStatus]:
        """Unless `fresh`, they are as last saved."""
        if not quotas:
            return []
        if fresh:
            await self.save()
        if self.recorder.trouble:
            raise self.recorder.trouble.with_traceback(None)
        if any(quota.name == "storage" for quota in quotas):
            async with self._walking:
                if fresh or time.monotonic() - self._walked > _WALK_EVERY:
                    self._kept = await asyncio.to_thread(
                        lambda: self._history.kept_bytes(self._workspaces) + self._snapshot_store.total_bytes()
                    )
                    self._walked = time.monotonic()
        return await self.recorder.read(lambda history: history.quota_statuses(owner, quotas, self._kept))

    def add_event(self, source: EventSource, kind: str, by: str | None, details: Mapping[str, object]) -> None:
        self.counts.add_event(kind, details)
        self.recorder.add(source, kind, by, details)
        if self._batch is None and kind != "created":  # that waits for a round, by when a kernel is up
            self._batch = self._tasks.spawn(self._save_soon())

    async def _save_soon(self) -> None:
        await asyncio.sleep(_BATCH)
        self._batch = None
        await self._save()

    async def _save(self) -> None:
        for row in await self.recorder.write(self._changed_rows):
            id = row.usage.id
            self.counts.add_use(self._rows[id].usage if id in self._rows else UsageAmounts(), row.usage)
            self._rows[id], self._saved[id] = row, row.usage.sent + row.usage.received
            if row.usage.ended:
                del self.accounts[id], self._rows[id], self._saved[id]

    def _changed_rows(self) -> list[SandboxRow]:
        return [row for id, account in self.accounts.items() if (row := account.row()) != self._rows.get(id)]

    async def _go_round(self) -> None:
        logs.current_sandbox.set(logs.NO_SANDBOX)
        due = time.monotonic() + _SAVE_EVERY
        while self.accounts:
            await asyncio.sleep(INTERVAL)
            # As the files now stand, so that a change to a quota needs no restart.
            quotas = {a: a.sandbox.settings.quota for a in self.accounts.values() if a.has_quota}
            if any(quotas.values()) or self.recorder.has_events or time.monotonic() >= due:
                due = time.monotonic() + _SAVE_EVERY
                await self.save()
            saved, known = dict(self._saved), dict[tuple[str, Sequence[Quota]], list[QuotaStatus]]()
            for account, own in quotas.items():
                try:
                    if (key := (account.source.owner, own)) not in known:
                        known[key] = await self.quota_statuses(*key, fresh=False)
                except SandboxError as error:
                    if sampler := account.running:
                        sampler.connection.end(f"its quotas cannot be checked ({error.message.rstrip('.')})")
                    continue
                ration_egress(account, known[key], saved.get(account.source.sandbox, 0))
                enforce(account, known[key])


class SandboxTelemetry(Feature):
    """Records one sandbox's events and usage, and holds it to its owner's quotas."""

    def __init__(self, telemetry: Telemetry, sandbox: Sandbox, network: Network, disk: DiskMeter) -> None:
        self.account = UsageAccount(sandbox, network.gate, disk)
        self._telemetry = telemetry
        self._sandbox = sandbox

    async def quota_statuses(self) -> list[QuotaStatus]:
        """Return how much is left of each quota in the sandbox's present settings."""
        return await self._telemetry.quota_statuses(self._sandbox.identity.owner, self._sandbox.settings.quota)

    async def admit(self, plan: Plan) -> None:
        self._open_account()
        await self._telemetry.admit(self.account, plan.settings.quota)

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        sandbox = self._sandbox

        def record_stop(_: object) -> None:
            reason = box.exit_reason
            if reason and reason is not sandbox.end_reason and not reason.was_asked_for:
                sandbox.record("stopped", cause=reason.cause, message=reason.message)

        box.connection.tasks.spawn(self.account.begin(box.connection).run()).add_done_callback(record_stop)
        self._telemetry.start_rounds()
        yield

    def on_event(self, kind: str, details: Mapping[str, object]) -> None:
        self._open_account()
        by = details.get("by")
        details = {key: value for key, value in details.items() if key != "by"}
        self._telemetry.add_event(self.account.source, kind, None if by is None else str(by), details)

    async def after_destroy(self) -> None:
        sandbox = self._sandbox
        if sandbox.box and (reason := sandbox.end_reason):
            sandbox.record("deleted", cause=reason.cause, message=reason.message, hint=reason.hint)
        if sandbox.identity.id in self._telemetry.accounts:
            self.account.ended = time.time()
            self._telemetry.recorder.tell_of_drops(self.account.source)
            await self._telemetry.save()

    def _open_account(self) -> None:
        """List the account for saving. A sandbox that fails before this leaves no record."""
        if not self._sandbox.is_ending:
            self._telemetry.accounts[self._sandbox.identity.id] = self.account


log = logging.getLogger(__name__)

_SLACK = 4 << 20
"""How much a box may still write when storage is used up, so that it can start and delete files."""


def report(account: UsageAccount, status: QuotaStatus) -> None:
    quota = status.quota
    account.sandbox.record("limit-exceeded", limit="quota", quota=quota.name, value=quota.limit, message=status.cause)


def ration_egress(account: UsageAccount, quota_statuses: list[QuotaStatus], counted: int) -> None:
    """Set how much more traffic the sandbox's gate may carry. `counted` is its own traffic in those statuses."""
    gate = account.gate
    tightest = min((s for s in quota_statuses if s.quota.name == "egress"), key=lambda s: s.left, default=None)
    gate.allowance = counted + tightest.left if tightest else math.inf
    if tightest:
        spent = QuotaStatus(tightest.quota, tightest.quota.limit, tightest.renews)
        gate.when_spent = Denial("quota", spent.cause, spent.hint)


def enforce(account: UsageAccount, quota_statuses: list[QuotaStatus]) -> None:
    """End the box if a quota is used up. The gate enforces egress, and storage ends only a box that keeps writing."""
    if not (sampler := account.running):
        return
    disk = account.disk
    if any(status.quota.name != "egress" for status in quota_statuses):
        sampler.connection.activity.mark_active()  # these quotas need readings sooner than an idle box gets them
    for status in quota_statuses:
        name = status.quota.name
        if name == "storage":
            disk.look_soon()
            sampler.disk_mark = disk.used if status.left else min(disk.used, sampler.disk_mark)
        is_to_blame = name != "egress" and (name != "storage" or disk.used > sampler.disk_mark + _SLACK)
        if is_to_blame and not status.left and sampler.connection.alive:
            log.debug("Ending the box, because the %s quota is used up", name)
            report(account, status)
            sampler.connection.end(status.cause)
