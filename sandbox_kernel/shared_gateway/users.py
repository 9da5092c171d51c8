"""The calls of a user's gateway, besides those for a box."""

import asyncio
import time

from ..aio import to_thread_uncancellable
from ..api import shared as s
from ..errors import SandboxError
from ..gateway.call import argument
from ..policy.rules import parse_entry
from ..policy.terms import Terms
from ..text import printable
from .call import Call
from .records import Lease

MAX_WAITING = 20
_PATIENCE = 30


async def terms(call: Call, request: s.ForProfile) -> Terms:
    offer, account = call.service.offer(call.member, request.profile), call.account
    placeholders = account.placeholders(offer.secrets)
    return offer.terms(account.name, account.authority.certificate, placeholders, call.service.offers.trusted)


async def ask(call: Call, request: s.Ask) -> s.Asked:
    offer, account = call.service.offer(call.member, request.profile), call.account
    entry, policy = argument("rule", parse_entry, request.rule), offer.policy()
    denials = [policy.check_widening(rule) for rule in offer.rules.expand([entry])]
    if not (denials and all(denials) and (denial := denials[0])):
        return s.Asked(is_filed=False)
    if denial.reason != "above_ceiling":
        raise SandboxError(denial.reason, f"{entry} cannot be allowed: {denial.message}.", "Ask an administrator.")
    earlier = account.appeals.get(rule := str(entry))
    if earlier and earlier.state == "rejected":
        raise SandboxError("rejected", f"An administrator has turned down {rule}.", "Only they can allow it now.")
    if not earlier:  # one that waits is left as it is, so that it cannot change under an administrator's eyes
        if sum(each.state == "waiting" for each in account.appeals.values()) >= MAX_WAITING:
            message = f"{MAX_WAITING} of your requests are waiting for the administrators already."
            raise SandboxError("too_large", message, "Have them answered first.")
        appeal = s.Appeal(account.name, rule, printable(request.reason, 250), "waiting", time.time(), "")
        account.appeals[rule] = appeal
        try:
            await to_thread_uncancellable(call.service.records.keep_appeal, appeal)
        except Exception:
            del account.appeals[rule]  # or asking again would say that it is filed, and a restart would lose it
            raise
        account.note("requested", subject=rule, detail=appeal.reason)
    return s.Asked(is_filed=True)


async def discard(call: Call, request: s.OfVolumes) -> s.Kept:
    """Some of a sandbox's volumes, which none of its boxes has."""
    if lease := _own(call, request):
        await call.service.leases.discard(lease, request.volumes)
    return s.Kept([])


async def release(call: Call, request: s.OfVolumes) -> s.Kept:
    """The sandbox has ended. If any volumes are named, they hold work that did not reach the user."""
    if not (lease := _own(call, request)):
        return s.Kept([])
    for running in (each for each in call.service.boxes_of(lease.user) if each.lease is lease):
        running.end("its sandbox has ended")
        await asyncio.wait_for(running.gone.wait(), _PATIENCE)
    if lease.volumes.intersection(request.volumes):
        hours = call.service.own.keep_volumes / 3600
        how = f"an administrator can fetch it within {hours:.3g}h"
        return s.Kept([f"the volume of {lease.id} at the shared gateway ({how})"])
    if lease.id not in call.service.leases_in_use:
        await call.service.leases.release(lease)
    return s.Kept([])


def _own(call: Call, request: s.OfVolumes) -> Lease | None:
    return call.service.leases.find(call.member.name, request.sandbox) if call.member.is_user else None
