"""The service's state, and the rounds in which it holds running boxes to the settings, the Hub and the quotas."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from .. import engines
from ..aio import to_thread_uncancellable
from ..api.shared_gateway import UserUsage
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

_REPEAT = 600
"""How soon the same failure is logged again."""

log = logging.getLogger(__name__)


async def run_periodically(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    said, said_at = "", 0.0
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except SandboxError as error:
            if error.message != said or time.monotonic() > said_at + _REPEAT:
                said, said_at = error.message, time.monotonic()
                log.error("%s %s", error.message, error.hint)
        except Exception:
            log.exception("A round failed")


_ROUND = 2.0
_MEASURE_EVERY = 10.0
_RECHECK_EVERY = 30.0
_RETRY = 10.0
_OVERLAP = 15 * 60.0
"""For how long a sandbox may have two boxes, as it does during a restore."""
_GATHER = 60.0
"""For how long connections to one host are counted in one entry of the audit."""
_MEASURED_AT_ONCE = 8


class Service:
    def __init__(self, path: str, offers: LoadedSettings, hub: Hub) -> None:
        self.offers, self.hub, self.own = offers, hub, offers.settings.service
        self.records = ServiceDatabase(state := Path(self.own.state))
        (state / "engine").mkdir(0o700, exist_ok=True)
        engines.sweep_boxes(self.records.id, state / "engine")
        self.leases = Leases(self.records, state / "engine", self._region_of)
        self.running: dict[str, HostedBox] = {}
        self._path, self._stamps, self._retry_at = path, offers.stamps, math.inf
        self._accounts: dict[str, UserAccount] = {}
        self._writing = asyncio.Lock()
        for appeal in self.records.appeals():
            self.account(appeal.user).appeals[appeal.rule] = appeal

    @property
    def accounts(self) -> Iterable[UserAccount]:
        return self._accounts.values()

    @property
    def leases_in_use(self) -> set[str]:
        return {each.lease.id for each in self.running.values()}

    def account(self, user: str) -> UserAccount:
        return self._accounts.get(user) or self._accounts.setdefault(user, UserAccount(user))

    def boxes_of(self, user: str) -> list[HostedBox]:
        return [each for each in self.running.values() if each.account.name == user]

    def offer(self, member: HubIdentity, profile: str) -> UserPolicy:
        if not member.is_user:
            raise SandboxError("forbidden", "Only a user of the Hub can have a sandbox.", "Use a user's token.")
        if (shard := shard_of(member.name, self.own.shards)) != self.own.shard:
            message = f"This is shard {self.own.shard} of the shared gateway, and yours is {shard}."
            hint = f"`url` under [remote] must list all {self.own.shards} in order, and JUPYTERHUB_USER be your name."
            raise SandboxError("forbidden", message, hint)
        choice = self.offers.settings.choose(member.groups, profile)
        return self.offers.offer(choice, self.account(member.name).granted)

    async def ration(self, boxes: Iterable[HostedBox]) -> dict[HostedBox, QuotaStatus]:
        """Give each gate what is left of the egress. Returns those whose CPU or memory hours are used up."""
        keys = {running: (running.account, running.offer.settings.quota) for running in boxes}
        asked, found, spent = {key for key in keys.values() if key[1]}, {}, dict[HostedBox, QuotaStatus]()
        if asked:
            async with self._writing:
                found = await asyncio.to_thread(
                    lambda: {
                        key: (read_quota_statuses(self.records, key[0].name, key[1]), key[0].written) for key in asked
                    }
                )
        for running, key in keys.items():
            gate, (own, written) = running.outlet.gate, found.get(key, ([], running.account.written))
            gate.allowance = math.inf
            if least := min((each for each in own if each.quota.name == "egress"), key=lambda s: s.left, default=None):
                gate.allowance = written.sent + written.received + least.left
                gate.when_spent = Denial("quota", replace(least, used=least.quota.limit).cause, renewal_hint(least))
            if used_up := next((each for each in own if not each.left and each.quota.name != "egress"), None):
                spent[running] = used_up
        return spent

    async def write(self, gathered: float = 0.0) -> None:
        """Usage and the audit. On a failure nothing is dropped."""
        async with self._writing:
            now = time.time()
            totals = {account: total for account in self.accounts if (total := account.now()) != account.written}
            entries = {account: found for account in self.accounts if (found := account.take_entries(now - gathered))}
            uses = [_less(total, account.written) for account, total in totals.items()]
            flat = sorted((entry for found in entries.values() for entry in found), key=lambda entry: entry.time)

            def store(in_use: set[str]) -> None:
                """In one piece, or a cancellation between the two would have the same use added again."""
                self.records.add(now, uses, flat, in_use)
                for account, total in totals.items():
                    account.written = total

            try:
                if uses or flat:
                    await to_thread_uncancellable(store, self.leases_in_use)
            except SandboxError:
                for account, found in entries.items():
                    account.put_back(found)
                raise

    def apply(self, boxes: Iterable[HostedBox]) -> None:
        """The settings and grants as they now stand. It does not wait for the Hub."""
        for running in boxes:
            try:
                running.follow(self.offer(running.asked.member, running.asked.profile))
            except SandboxError as error:
                _withdraw(running, error)

    async def go_round(self) -> None:
        await asyncio.gather(
            run_periodically(_ROUND, self._follow_settings),
            run_periodically(_ROUND, self._hold_to_quotas),
            run_periodically(_MEASURE_EVERY, lambda: _measure(list(self.running.values()))),
            run_periodically(_RECHECK_EVERY, self._follow_hub),
            run_periodically(min(self.own.keep_volumes, 60), self._tidy),
        )

    async def _follow_hub(self) -> None:
        """While it cannot be asked, each box keeps the groups that its user last had."""
        for running in list(self.running.values()):
            try:
                running.asked.member = await self.hub.identify(running.asked.token)
                self.apply([running])
            except SandboxError as error:
                if error.reason not in ("not_logged_in", "forbidden"):
                    raise
                _withdraw(running, error)

    async def _follow_settings(self) -> None:
        """A file that cannot be used leaves all as it was. It may be half written, or name one that is yet to come."""
        now = await asyncio.to_thread(lambda: {path: file_stamp(path) for path in self._stamps})
        if now == self._stamps and time.monotonic() < self._retry_at:
            return
        self._stamps, self._retry_at = now, time.monotonic() + _RETRY
        self.offers = await asyncio.to_thread(LoadedSettings, self._path)
        self._stamps, self._retry_at = self.offers.stamps, math.inf
        if self.offers.settings.service != self.own:
            log.warning("A change to [service] counts from the next start.")
        self.apply(self.running.values())
        log.info("The settings were read again.")

    async def _hold_to_quotas(self) -> None:
        boxes = list(self.running.values())
        await _measure([each for each in boxes if any(q.name == "cpu" for q in each.offer.settings.quota)])
        try:
            await self.write(_GATHER)
            for running, spent in (await self.ration(boxes)).items():
                running.end(spent.cause)
        except SandboxError as error:
            for running in (each for each in boxes if each.offer.settings.quota):
                running.end("its quotas cannot be checked")
            raise error

    async def _tidy(self) -> None:
        first: dict[str, HostedBox] = {}
        for running in self.running.values():
            older = first.setdefault(running.lease.id, running)
            if older is not running and running.started < time.time() - _OVERLAP:
                older.end("another box had taken its place")
        for lease in self.leases.idle(self.leases_in_use):
            if lease.used < time.time() - self.own.keep_volumes and lease.id not in self.leases_in_use:
                is_gone = await self.leases.release(lease)
                if is_gone:
                    self.account(lease.user).note("removed", lease.id, detail="its volumes had been left")
        await asyncio.to_thread(self.records.trim_audit, time.time() - self.own.keep_audit)

    def _region_of(self, profile: str) -> Region:
        file = self.offers.settings.file
        return settings.resolve([file], profile if profile in file.profiles else schema.DEFAULT_PROFILE, {}).region


def _withdraw(running: HostedBox, why: SandboxError) -> None:
    running.end(f"the shared gateway no longer offers it ({why.message.rstrip('.')})")


def _less(total: UserUsage, earlier: UserUsage) -> UserUsage:
    pairs = zip(msgspec.structs.astuple(total)[1:], msgspec.structs.astuple(earlier)[1:], strict=True)
    return UserUsage(total.user, *(now - then for now, then in pairs))


async def _measure(boxes: list[HostedBox]) -> None:
    async def work() -> None:
        while boxes:
            await boxes.pop().measure()

    await asyncio.gather(*(work() for _ in range(_MEASURED_AT_ONCE)))
