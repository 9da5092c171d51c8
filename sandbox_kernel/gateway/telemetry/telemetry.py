"""Saves each sandbox's events and usage, counts them for Prometheus, and enforces quotas.

Each gateway enforces quotas on its own boxes, from the totals of all gateways. With no quota, nothing here delays a
start.
"""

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

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.25
_SAVE_SECONDS = 5.0
"""How often usage is saved when there is no quota and no new event."""
_MEASURE_STORAGE_SECONDS = 30.0
_STORAGE_SLACK = 4 << 20
"""How much a box may still write when storage is used up, so that it can start and delete files."""


class MetricCounters:
    """The counts for Prometheus that have not yet been written, by name and label.

    A label is always a word from this source code, and never a guest's or a user's text.
    """

    def __init__(self) -> None:
        self.unwritten: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.changed = asyncio.Event()

    def add(self, name: str, label: object = "", amount: float = 1) -> None:
        if amount > 0:
            self.unwritten[name, str(label)] += amount
            self.changed.set()

    def add_event(self, kind: str, details: Mapping[str, object]) -> None:
        """Count an event, even one that the recorder drops."""
        if kind == "permission-violated":
            self.add("denials", details.get("reason", "forbidden"))
        elif kind == "limit-exceeded":
            times = details.get("times")
            self.add("limits_exceeded", details["limit"], times if isinstance(times, int) else 1)

    def add_usage(self, earlier: UsageAmounts, now: UsageAmounts) -> None:
        self.add("cpu_seconds", "", now.cpu_seconds - earlier.cpu_seconds)
        self.add("network_bytes", "sent", now.sent - earlier.sent)
        self.add("network_bytes", "received", now.received - earlier.received)


class Telemetry:
    """The events, usage and quotas of all of one gateway's sandboxes."""

    def __init__(self, paths: RuntimePaths, snapshot_store: SnapshotStore) -> None:
        self._snapshot_store = snapshot_store
        self._history = History(paths)
        self.recorder = EventRecorder(self._history)
        self.counts = MetricCounters()
        self.accounts: dict[str, UsageAccount] = {}
        """The accounts, by sandbox id. An account stays until its sandbox's end has been written."""
        self._workspaces = paths.state / "workspaces"
        self._tasks = TaskSet()
        self._periodic_task: asyncio.Task[None] | None = None
        self._batch_task: asyncio.Task[None] | None = None
        self._stored_bytes = 0
        self._stored_at = -math.inf
        self._storage_lock = asyncio.Lock()
        self._rows: dict[str, SandboxRow] = {}
        """Each sandbox's row, as it was last written."""

    def record_refusal(self, principal: Principal, sandbox: Sandbox | None, message: str) -> None:
        """Record that a call was forbidden. With no sandbox, only an MCP client's refusals are recorded."""
        if sandbox:
            sandbox.record("permission-violated", by=principal.label, reason="forbidden", message=message)
        elif principal.agent:
            details = {"reason": "forbidden", "message": message}
            self.add_event(EventSource(NO_SANDBOX, principal.owner), "permission-violated", principal.agent, details)

    async def admit(self, account: UsageAccount, quotas: Sequence[Quota]) -> None:
        """Raise SandboxError if a quota allows no new box for this account."""
        quota_statuses = await self.quota_statuses(account.source.owner, quotas)
        for status in quota_statuses:
            # A sandbox that has run before may start with its storage used up, or its files could never be deleted.
            if not status.left and not (status.quota.name == "storage" and account.sampler):
                log.debug("Refused a box, because the %s quota is used up", status.quota.name)
                _record_exceeded(account, status)
                raise status.refusal()
        _set_egress_allowance(account, quota_statuses, _traffic(self._rows.get(account.source.sandbox)))

    def start_periodic_saves(self) -> None:
        """Save usage and enforce quotas regularly, for as long as there are accounts."""
        if self._periodic_task is None or self._periodic_task.done():
            self._periodic_task = self._tasks.spawn(self._save_and_enforce())

    async def save(self) -> None:
        """Write all queued events and current usage. A failure is not raised, but left in `recorder.write_error`."""
        await asyncio.shield(self._tasks.spawn(self._save()))

    async def quota_statuses(self, owner: str, quotas: Sequence[Quota], fresh: bool = True) -> list[QuotaStatus]:
        """Return how much of each quota is used. Without `fresh`, the figures are those that were last saved.

        Raise SandboxError if the history cannot be written or read.
        """
        if not quotas:
            return []
        if fresh:
            await self.save()
        if self.recorder.write_error:
            raise self.recorder.write_error.with_traceback(None)
        if any(quota.name == "storage" for quota in quotas):
            async with self._storage_lock:
                if fresh or time.monotonic() - self._stored_at > _MEASURE_STORAGE_SECONDS:
                    self._stored_bytes = await asyncio.to_thread(self._measure_storage)
                    self._stored_at = time.monotonic()
        return await self.recorder.read(lambda history: history.quota_statuses(owner, quotas, self._stored_bytes))

    def add_event(self, source: EventSource, kind: str, by: str | None, details: Mapping[str, object]) -> None:
        """Count an event, and queue it to be written soon."""
        self.counts.add_event(kind, details)
        self.recorder.add(source, kind, by, details)
        # "created" waits for the next periodic save, so that writing it does not slow a kernel's start.
        if self._batch_task is None and kind != "created":
            self._batch_task = self._tasks.spawn(self._save_soon())

    def _measure_storage(self) -> int:
        return self._history.kept_bytes(self._workspaces) + self._snapshot_store.total_bytes()

    async def _save_soon(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        self._batch_task = None
        await self._save()

    async def _save(self) -> None:
        for row in await self.recorder.write(self._changed_rows):
            id = row.usage.id
            self.counts.add_usage(self._rows[id].usage if id in self._rows else UsageAmounts(), row.usage)
            self._rows[id] = row
            if row.usage.ended:
                del self.accounts[id], self._rows[id]

    def _changed_rows(self) -> list[SandboxRow]:
        return [row for id, account in self.accounts.items() if (row := account.row()) != self._rows.get(id)]

    async def _save_and_enforce(self) -> None:
        logs.current_sandbox.set(logs.NO_SANDBOX)
        due = time.monotonic() + _SAVE_SECONDS
        while self.accounts:
            await asyncio.sleep(INTERVAL)
            # The current settings are used, so that a change to a quota needs no restart.
            quotas = {each: each.sandbox.settings.quota for each in self.accounts.values() if each.has_quota}
            if any(quotas.values()) or self.recorder.has_events or time.monotonic() >= due:
                due = time.monotonic() + _SAVE_SECONDS
                await self.save()
            await self._enforce(quotas)

    async def _enforce(self, quotas: Mapping[UsageAccount, Sequence[Quota]]) -> None:
        """Hold each account to its quotas. If they cannot be checked, its box is ended."""
        saved_rows = dict(self._rows)
        statuses: dict[tuple[str, Sequence[Quota]], list[QuotaStatus]] = {}
        for account, own_quotas in quotas.items():
            key = account.source.owner, own_quotas
            try:
                if key not in statuses:
                    statuses[key] = await self.quota_statuses(*key, fresh=False)
            except SandboxError as error:
                if sampler := account.running:
                    log.debug("Ending the box of %s, because its quotas cannot be checked", account.source.sandbox)
                    sampler.connection.end(f"its quotas cannot be checked ({error.message.rstrip('.')})")
                continue
            _set_egress_allowance(account, statuses[key], _traffic(saved_rows.get(account.source.sandbox)))
            _enforce_quotas(account, statuses[key])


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

        sampler = self.account.start_sampler(box.connection)
        box.connection.tasks.spawn(sampler.run()).add_done_callback(record_stop)
        self._telemetry.start_periodic_saves()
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
            self._telemetry.recorder.report_drops(self.account.source)
            await self._telemetry.save()

    def _open_account(self) -> None:
        """List the account for saving. A sandbox that fails before this leaves no record."""
        if not self._sandbox.is_ending:
            self._telemetry.accounts[self._sandbox.identity.id] = self.account


def _traffic(row: SandboxRow | None) -> int:
    return row.usage.sent + row.usage.received if row else 0


def _record_exceeded(account: UsageAccount, status: QuotaStatus) -> None:
    quota = status.quota
    account.sandbox.record("limit-exceeded", limit="quota", quota=quota.name, value=quota.limit, message=status.cause)


def _set_egress_allowance(account: UsageAccount, quota_statuses: list[QuotaStatus], counted: int) -> None:
    """Set how much more traffic the sandbox's gate may carry. `counted` is its own traffic in those statuses."""
    gate = account.gate
    tightest = min((s for s in quota_statuses if s.quota.name == "egress"), key=lambda s: s.left, default=None)
    gate.allowance = counted + tightest.left if tightest else math.inf
    if tightest:
        spent = QuotaStatus(tightest.quota, tightest.quota.limit, tightest.renews)
        gate.when_spent = Denial("quota", spent.cause, spent.hint)


def _enforce_quotas(account: UsageAccount, quota_statuses: list[QuotaStatus]) -> None:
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
            sampler.disk_baseline = disk.used if status.left else min(disk.used, sampler.disk_baseline)
        must_end = name != "egress" and (name != "storage" or disk.used > sampler.disk_baseline + _STORAGE_SLACK)
        if must_end and not status.left and sampler.connection.alive:
            log.debug("Ending the box of %s, because the %s quota is used up", account.source.sandbox, name)
            _record_exceeded(account, status)
            sampler.connection.end(status.cause)
