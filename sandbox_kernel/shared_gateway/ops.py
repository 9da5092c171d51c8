"""The calls of a user's gateway, besides those for a box."""

import asyncio
import difflib
import time
from dataclasses import dataclass, field

from ..aio import to_thread_uncancellable
from ..api import shared_gateway as s
from ..api.shared_gateway import UPGRADE
from ..errors import SandboxError
from ..gateway.call import argument
from ..policy.remote_policy import RemotePolicy
from ..policy.rules import parse_entry
from ..text import printable, quoted
from .accounts import UserAccount
from .database import Lease, day_of
from .hub import HubIdentity
from .service import Service


@dataclass
class ServiceCall:
    service: Service
    member: HubIdentity
    token: str = field(repr=False)
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    has_switched: bool = False

    @property
    def account(self) -> UserAccount:
        return self.service.account(self.member.name)

    def switch(self) -> None:
        """From HTTP to the call's own stream."""
        self.has_switched = True
        head = f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n\r\n"
        self.writer.write(head.encode())


MAX_WAITING = 20
_PATIENCE = 30


async def terms(call: ServiceCall, request: s.ProfileRequest) -> RemotePolicy:
    offer, account = call.service.offer(call.member, request.profile), call.account
    placeholders = account.placeholders(offer.secrets)
    return offer.terms(account.name, account.authority.certificate, placeholders, call.service.offers.trusted)


async def ask(call: ServiceCall, request: s.SubmitAccessRequest) -> s.AccessRequestResult:
    offer, account = call.service.offer(call.member, request.profile), call.account
    entry, policy = argument("rule", parse_entry, request.rule), offer.policy()
    denials = [policy.check_widening(rule) for rule in offer.rules.expand([entry])]
    if not (denials and all(denials) and (denial := denials[0])):
        return s.AccessRequestResult(is_filed=False)
    if denial.reason != "above_ceiling":
        raise SandboxError(denial.reason, f"{entry} cannot be allowed: {denial.message}.", "Ask an administrator.")
    earlier = account.appeals.get(rule := str(entry))
    if earlier and earlier.state == "rejected":
        raise SandboxError("rejected", f"An administrator has turned down {rule}.", "Only they can allow it now.")
    if not earlier:  # one that waits is left as it is, so that it cannot change under an administrator's eyes
        if sum(each.state == "waiting" for each in account.appeals.values()) >= MAX_WAITING:
            message = f"{MAX_WAITING} of your requests are waiting for the administrators already."
            raise SandboxError("too_large", message, "Have them answered first.")
        appeal = s.AccessRequestRecord(account.name, rule, printable(request.reason, 250), "waiting", time.time(), "")
        account.appeals[rule] = appeal
        try:
            await to_thread_uncancellable(call.service.records.keep_appeal, appeal)
        except Exception:
            del account.appeals[rule]  # or asking again would say that it is filed, and a restart would lose it
            raise
        account.note("requested", subject=rule, detail=appeal.reason)
    return s.AccessRequestResult(is_filed=True)


async def discard(call: ServiceCall, request: s.VolumesRequest) -> s.KeptVolumes:
    """Some of a sandbox's volumes, which none of its boxes has."""
    if lease := _own(call, request):
        await call.service.leases.discard(lease, request.volumes)
    return s.KeptVolumes([])


async def release(call: ServiceCall, request: s.VolumesRequest) -> s.KeptVolumes:
    """The sandbox has ended. If any volumes are named, they hold work that did not reach the user."""
    if not (lease := _own(call, request)):
        return s.KeptVolumes([])
    for running in (each for each in call.service.boxes_of(lease.user) if each.lease is lease):
        running.end("its sandbox has ended")
        await asyncio.wait_for(running.gone.wait(), _PATIENCE)
    if lease.volumes.intersection(request.volumes):
        hours = call.service.own.keep_volumes / 3600
        how = f"an administrator can fetch it within {hours:.3g}h"
        return s.KeptVolumes([f"the volume of {lease.id} at the shared gateway ({how})"])
    if lease.id not in call.service.leases_in_use:
        await call.service.leases.release(lease)
    return s.KeptVolumes([])


def _own(call: ServiceCall, request: s.VolumesRequest) -> Lease | None:
    return call.service.leases.find(call.member.name, request.sandbox) if call.member.is_user else None


async def sandboxes(call: ServiceCall, request: s.AdminQuery) -> list[s.BoxSummary]:
    found = (each.described() for each in call.service.running.values())
    return [each for each in found if request.user in (None, each.user)]


async def stop(call: ServiceCall, request: s.StopBoxes) -> list[s.BoxSummary]:
    """Volumes are kept, so the user loses no file, and may start it again."""
    if request.sandbox is None and request.user is None:
        raise SandboxError("bad_request", "Nothing is named to stop.", "Give a sandbox's id, or a user.")
    found = [
        each
        for each in call.service.running.values()
        if request.sandbox in (None, each.lease.id) and request.user in (None, each.account.name)
    ]
    described = [each.described() for each in found]
    for running in found:
        running.account.note("stopped", running.lease.id, detail=f"by {call.member.name}")
        running.end("an administrator stopped it")
    await asyncio.gather(*(running.gone.wait() for running in found))
    return described


async def usage(call: ServiceCall, request: s.AdminQuery) -> list[s.UserUsage]:
    await call.service.write()
    return await asyncio.to_thread(call.service.records.usage, day_of(request.since), request.user)


async def audit(call: ServiceCall, request: s.AdminQuery) -> list[s.AuditEntry]:
    """One page."""
    if not request.after:
        await call.service.write()
    return await asyncio.to_thread(call.service.records.audit, request.since, request.user, request.after)


async def requests(call: ServiceCall, request: s.AdminQuery) -> list[s.AccessRequestRecord]:
    accounts = (each for each in call.service.accounts if request.user in (None, each.name))
    return [appeal for account in accounts for appeal in account.appeals.values()]


async def grant(call: ServiceCall, request: s.AnswerAccessRequest) -> s.AccessRequestRecord:
    return await _answer(call, request, "granted", "It is within your ceiling now, and `net allow` opens it.")


async def reject(call: ServiceCall, request: s.AnswerAccessRequest) -> s.AccessRequestRecord:
    """It takes back a grant too."""
    return await _answer(call, request, "rejected", "")


async def _answer(call: ServiceCall, request: s.AnswerAccessRequest, state: str, advice: str) -> s.AccessRequestRecord:
    service, rule = call.service, str(argument("rule", parse_entry, request.rule))
    used = await asyncio.to_thread(service.records.usage, day_of(0))
    if request.user not in (known := {each.name for each in service.accounts} | {use.user for use in used}):
        close = difflib.get_close_matches(request.user, known, n=1)
        hint = f"Did you mean {quoted(close[0])}?" if close else "Give the user's name first, and then the rule."
        raise SandboxError("not_found", f"No user {quoted(request.user)} has used this shared gateway.", hint)
    account = service.account(request.user)
    reason = account.appeals[rule].reason if rule in account.appeals else ""
    appeal = s.AccessRequestRecord(account.name, rule, reason, state, time.time(), call.member.name)
    await to_thread_uncancellable(service.records.keep_appeal, appeal)
    account.appeals[rule] = appeal
    account.note(state, subject=rule, detail=f"by {call.member.name}")
    service.apply(boxes := service.boxes_of(account.name))
    for running in boxes:
        running.tell(s.RemoteEvent(notice=f"An administrator has {state} {rule}. {advice}".strip()))
    return appeal
