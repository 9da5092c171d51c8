"""The service's state, and the periodic tasks that hold running boxes to the settings, the Hub and the quotas."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec

from ..aio import to_thread_uncancellable
from ..api.shared_gateway import UserUsage
from ..engines import EngineRegistry
from ..engines.poller import file_stamp
from ..errors import SandboxError
from ..policy import schema, settings
from ..policy.network import Denial
from ..policy.quotas import QuotaStatus
from ..policy.regions import Region
from ..policy.remote_policy import shard_of
from .accounts import UserAccount, read_quota_statuses, renewal_hint
from .database import Leases, ServiceDatabase
from .hosted_box import HostedBox
from .hub import Hub, HubIdentity
from .user_policy import LoadedSettings, UserPolicy

_LOG_AGAIN_AFTER = 600
"""Seconds until the same failure is logged again."""

log = logging.getLogger(__name__)

_CHECK_EVERY = 2.0
_MEASURE_EVERY = 10.0
_RECHECK_EVERY = 30.0
_RETRY_SETTINGS_AFTER = 10.0
_MAX_OVERLAP = 15 * 60.0
"""Seconds for which a sandbox may have two boxes, as it does during a restore."""
_AUDIT_BATCH_SECONDS = 60.0
"""Connections to one host within this time are counted in one audit entry."""
_MEASURED_AT_ONCE = 8


async def run_periodically(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    """Call `work` forever, with this pause before each call. Log its errors and go on."""
    last_message = ""
    logged_at = 0.0
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except SandboxError as error:
            if error.message != last_message or time.monotonic() > logged_at + _LOG_AGAIN_AFTER:
                last_message = error.message
                logged_at = time.monotonic()
                log.error("%s %s", error.message, error.hint)
        except Exception:
            log.exception("A periodic task failed")


class Service:
    """The state of a shared gateway. Creating it removes the boxes that an earlier run left."""

    def __init__(self, path: str, loaded_settings: LoadedSettings, hub: Hub, engines: EngineRegistry) -> None:
        self.engines = engines
        self.loaded_settings = loaded_settings
        self.hub = hub
        self.options = loaded_settings.settings.service
        state = Path(self.options.state)
        self.database = ServiceDatabase(state)
        (state / "engine").mkdir(0o700, exist_ok=True)
        engines.sweep_boxes(self.database.id, state / "engine")
        self.leases = Leases(self.database, engines, state / "engine", self._region_of)
        self.boxes: dict[str, HostedBox] = {}
        self._path = path
        self._stamps = loaded_settings.stamps
        self._retry_at = math.inf
        self._accounts: dict[str, UserAccount] = {}
        self._flush_lock = asyncio.Lock()
        for record in self.database.access_requests():
            self.account(record.user).access_requests[record.rule] = record

    @property
    def accounts(self) -> Iterable[UserAccount]:
        return self._accounts.values()

    @property
    def leases_in_use(self) -> set[str]:
        return {hosted.lease.id for hosted in self.boxes.values()}

    def account(self, user: str) -> UserAccount:
        if user not in self._accounts:
            self._accounts[user] = UserAccount(user)
        return self._accounts[user]

    def boxes_of(self, user: str) -> list[HostedBox]:
        return [hosted for hosted in self.boxes.values() if hosted.account.name == user]

    def user_policy(self, identity: HubIdentity, profile: str) -> UserPolicy:
        """Return what this caller may have under a profile, or raise SandboxError if they may have nothing here."""
        if not identity.is_user:
            raise SandboxError("forbidden", "Only a user of the Hub can have a sandbox.", "Use a user's token.")
        if (shard := shard_of(identity.name, self.options.shards)) != self.options.shard:
            message = f"This is shard {self.options.shard} of the shared gateway, and yours is {shard}."
            hint = (
                f"`url` under [remote] must list all {self.options.shards} in order, and JUPYTERHUB_USER be your name."
            )
            raise SandboxError("forbidden", message, hint)
        choice = self.loaded_settings.settings.choose(identity.groups, profile)
        return self.loaded_settings.user_policy(choice, self.account(identity.name).granted_rules)

    async def apply_quotas(self, boxes: Iterable[HostedBox]) -> dict[HostedBox, QuotaStatus]:
        """Tell each box's gate how much egress is left. Return the boxes whose CPU or memory quota is used up."""
        keys = {hosted: (hosted.account, hosted.user_policy.settings.quota) for hosted in boxes}
        limited = {(account, quotas) for account, quotas in keys.values() if quotas}
        readings: dict[object, tuple[list[QuotaStatus], UserUsage]] = {}

        def read() -> None:
            for account, quotas in limited:
                readings[account, quotas] = (
                    read_quota_statuses(self.database, account.name, quotas),
                    account.stored_usage,
                )

        if limited:
            async with self._flush_lock:  # so that `stored_usage` matches the database
                await asyncio.to_thread(read)
        exhausted = {}
        for hosted, key in keys.items():
            statuses, stored = readings.get(key, ([], hosted.account.stored_usage))
            gate = hosted.egress.gate
            gate.allowance = math.inf
            if egress := [status for status in statuses if status.quota.name == "egress"]:
                tightest = min(egress, key=lambda status: status.left)
                gate.allowance = stored.sent + stored.received + tightest.left
                cause = replace(tightest, used=tightest.quota.limit).cause
                gate.when_spent = Denial("quota", cause, renewal_hint(tightest))
            if used_up := [status for status in statuses if not status.left and status.quota.name != "egress"]:
                exhausted[hosted] = used_up[0]
        return exhausted

    async def flush(self, batch_seconds: float = 0.0) -> None:
        """Store the new usage and audit entries. Nothing is lost on a failure.

        Audit counters younger than `batch_seconds` stay in memory, to count more events.
        """
        async with self._flush_lock:
            now = time.time()
            totals = {}
            entries = {}
            for account in self.accounts:
                total = account.current_usage()
                if total != account.stored_usage:
                    totals[account] = total
                entries[account] = account.take_audit_entries(now - batch_seconds)
            usages = [_usage_since(total, account.stored_usage) for account, total in totals.items()]
            all_entries = sorted(chain.from_iterable(entries.values()), key=lambda entry: entry.time)

            def store(in_use: set[str]) -> None:
                # Both steps run in one thread. A cancellation between them would add the same usage twice.
                self.database.add(now, usages, all_entries, in_use)
                for account, total in totals.items():
                    account.stored_usage = total

            try:
                if usages or all_entries:
                    await to_thread_uncancellable(store, self.leases_in_use)
            except SandboxError:
                for account, taken in entries.items():
                    account.restore_audit_entries(taken)
                raise

    def apply_policies(self, boxes: Iterable[HostedBox]) -> None:
        """Apply the current settings and grants to these boxes, without asking the Hub."""
        for hosted in boxes:
            try:
                hosted.apply_policy(self.user_policy(hosted.request.identity, hosted.request.profile))
            except SandboxError as error:
                _withdraw(hosted, error)

    async def run_periodic_tasks(self) -> None:
        await asyncio.gather(
            run_periodically(_CHECK_EVERY, self._reload_settings),
            run_periodically(_CHECK_EVERY, self._enforce_quotas),
            run_periodically(_MEASURE_EVERY, lambda: _measure(list(self.boxes.values()))),
            run_periodically(_RECHECK_EVERY, self._recheck_tokens),
            run_periodically(min(self.options.keep_volumes, 60), self._clean_up),
        )

    async def _recheck_tokens(self) -> None:
        """Ask the Hub again about each box's user. While it is unreachable, users keep their last known groups."""
        for hosted in list(self.boxes.values()):
            try:
                hosted.request.identity = await self.hub.identify(hosted.request.token)
                self.apply_policies([hosted])
            except SandboxError as error:
                if error.reason not in ("not_logged_in", "forbidden"):
                    raise
                _withdraw(hosted, error)

    async def _reload_settings(self) -> None:
        """Load the settings again if a file has changed.

        An unusable file changes nothing and is tried again: it may be half written, or name a file that is still to
        come.
        """
        now = await asyncio.to_thread(lambda: {path: file_stamp(path) for path in self._stamps})
        if now == self._stamps and time.monotonic() < self._retry_at:
            return
        self._stamps = now
        self._retry_at = time.monotonic() + _RETRY_SETTINGS_AFTER
        self.loaded_settings = await asyncio.to_thread(LoadedSettings, self._path)
        self._stamps = self.loaded_settings.stamps
        self._retry_at = math.inf
        if self.loaded_settings.settings.service != self.options:
            log.warning("Changes under [service] apply only after a restart.")
        self.apply_policies(self.boxes.values())
        log.info("The settings were read again.")

    async def _enforce_quotas(self) -> None:
        boxes = list(self.boxes.values())
        await _measure([hosted for hosted in boxes if any(q.name == "cpu" for q in hosted.user_policy.settings.quota)])
        try:
            await self.flush(_AUDIT_BATCH_SECONDS)
            for hosted, spent in (await self.apply_quotas(boxes)).items():
                hosted.end(spent.cause)
        except SandboxError:
            for hosted in boxes:
                if hosted.user_policy.settings.quota:
                    hosted.end("its quotas cannot be checked")
            raise

    async def _clean_up(self) -> None:
        """End boxes that were replaced long ago, remove abandoned volumes, and trim the audit log."""
        first: dict[str, HostedBox] = {}
        for hosted in self.boxes.values():
            older = first.setdefault(hosted.lease.id, hosted)
            if older is not hosted and hosted.started < time.time() - _MAX_OVERLAP:
                older.end("another box had taken its place")
        for lease in self.leases.idle(self.leases_in_use):
            if lease.used < time.time() - self.options.keep_volumes and lease.id not in self.leases_in_use:
                is_gone = await self.leases.release(lease)
                if is_gone:
                    self.account(lease.user).audit("removed", lease.id, detail="its volumes had been left")
        await asyncio.to_thread(self.database.trim_audit, time.time() - self.options.keep_audit)

    def _region_of(self, profile: str) -> Region:
        file = self.loaded_settings.settings.file
        return settings.resolve([file], profile if profile in file.profiles else schema.DEFAULT_PROFILE, {}).region


def _withdraw(hosted: HostedBox, error: SandboxError) -> None:
    hosted.end(f"the shared gateway no longer offers it ({error.message.rstrip('.')})")


def _usage_since(total: UserUsage, earlier: UserUsage) -> UserUsage:
    pairs = zip(msgspec.structs.astuple(total)[1:], msgspec.structs.astuple(earlier)[1:], strict=True)
    return UserUsage(total.user, *(now - then for now, then in pairs))


async def _measure(boxes: list[HostedBox]) -> None:
    """Measure these boxes, a few at a time. This empties the list."""

    async def work() -> None:
        while boxes:
            await boxes.pop().measure()

    await asyncio.gather(*(work() for _ in range(_MEASURED_AT_ONCE)))
