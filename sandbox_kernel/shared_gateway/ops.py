"""The handlers of the shared gateway's calls, except for those in `start_box.py`.

`__main__.py` authenticates the caller, and checks who may make which call, before a handler runs.
"""

import asyncio
import difflib
import time
from dataclasses import dataclass, field

from ..aio import to_thread_uncancellable
from ..api import shared_gateway as s
from ..errors import SandboxError
from ..policy.remote_policy import RemotePolicy
from ..policy.rules import parse_entry
from ..policy.values import argument
from ..text import printable, quoted
from ..wire.http import encode_response
from .accounts import UserAccount
from .database import Lease, day_of
from .hub import HubIdentity
from .service import Service

MAX_WAITING = 20
"""The most unanswered access requests that one user may have."""
_STOP_TIMEOUT = 30


@dataclass
class ServiceCall:
    """One call from a caller whom the Hub has identified."""

    service: Service
    identity: HubIdentity
    token: str = field(repr=False)
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    is_upgraded: bool = False

    @property
    def account(self) -> UserAccount:
        return self.service.account(self.identity.name)

    def upgrade(self) -> None:
        """Send a 101 response. From then on the handler owns the connection, and its result is not sent."""
        self.is_upgraded = True
        self.writer.write(encode_response(101, [("Connection", "Upgrade"), ("Upgrade", s.UPGRADE)]))


async def terms(call: ServiceCall, request: s.ProfileRequest) -> RemotePolicy:
    """Return the policy that the user's own gateway must follow for a profile."""
    user_policy = call.service.user_policy(call.identity, request.profile)
    account = call.account
    placeholders = account.placeholders(user_policy.secrets)
    return user_policy.terms(
        account.name, account.authority.certificate, placeholders, call.service.loaded_settings.trusted
    )


async def ask(call: ServiceCall, request: s.SubmitAccessRequest) -> s.AccessRequestResult:
    """File a request to the administrators for a network rule that is above the user's ceiling."""
    user_policy = call.service.user_policy(call.identity, request.profile)
    account = call.account
    entry = argument("rule", parse_entry, request.rule)
    policy = user_policy.network_policy()
    denials = [policy.check_widening(rule) for rule in user_policy.rules.expand([entry])]
    denial = denials[0] if denials and all(denials) else None
    if not denial:
        return s.AccessRequestResult(is_filed=False)
    if denial.reason != "above_ceiling":
        raise SandboxError(denial.reason, f"{entry} cannot be allowed: {denial.message}.", "Ask an administrator.")
    rule = str(entry)
    earlier = account.access_requests.get(rule)
    if earlier and earlier.state == "rejected":
        raise SandboxError("rejected", f"An administrator has turned down {rule}.", "Only they can allow it now.")
    if not earlier:  # a waiting request is not updated, so that it cannot change while an administrator reads it
        if sum(record.state == "waiting" for record in account.access_requests.values()) >= MAX_WAITING:
            message = f"{MAX_WAITING} of your requests are waiting for the administrators already."
            raise SandboxError("too_large", message, "Have them answered first.")
        record = s.AccessRequestRecord(account.name, rule, printable(request.reason, 250), "waiting", time.time(), "")
        account.access_requests[rule] = record
        try:
            await to_thread_uncancellable(call.service.database.save_access_request, record)
        except Exception:
            # Otherwise a second try would report the request as filed, and a restart would lose it.
            del account.access_requests[rule]
            raise
        account.audit("requested", subject=rule, detail=record.reason)
    return s.AccessRequestResult(is_filed=True)


async def discard(call: ServiceCall, request: s.VolumesRequest) -> s.KeptVolumes:
    """Remove some volumes of a sandbox. None of its boxes uses them."""
    if lease := _find_lease(call, request):
        await call.service.leases.discard(lease, request.volumes)
    return s.KeptVolumes([])


async def release(call: ServiceCall, request: s.VolumesRequest) -> s.KeptVolumes:
    """End a sandbox and remove its volumes.

    If the request names volumes, they hold work that did not reach the user. Then all are kept until they expire.
    """
    if not (lease := _find_lease(call, request)):
        return s.KeptVolumes([])
    for hosted in call.service.boxes_of(lease.user):
        if hosted.lease is lease:
            hosted.end("its sandbox has ended")
            async with asyncio.timeout(_STOP_TIMEOUT):
                await hosted.gone.wait()
    if lease.volumes.intersection(request.volumes):
        hours = call.service.options.keep_volumes / 3600
        how = f"an administrator can fetch it within {hours:.3g}h"
        return s.KeptVolumes([f"the volume of {lease.id} at the shared gateway ({how})"])
    if lease.id not in call.service.leases_in_use:
        await call.service.leases.release(lease)
    return s.KeptVolumes([])


def _find_lease(call: ServiceCall, request: s.VolumesRequest) -> Lease | None:
    return call.service.leases.find(call.identity.name, request.sandbox) if call.identity.is_user else None


async def sandboxes(call: ServiceCall, request: s.AdminQuery) -> list[s.BoxSummary]:
    """List the running boxes, for an administrator."""
    return [hosted.summary() for hosted in call.service.boxes.values() if request.user in (None, hosted.account.name)]


async def stop(call: ServiceCall, request: s.StopBoxes) -> list[s.BoxSummary]:
    """Stop boxes, for an administrator. Their volumes are kept, so the user loses no file and may start again."""
    if request.sandbox is None and request.user is None:
        raise SandboxError("bad_request", "Nothing is named to stop.", "Give a sandbox's id, or a user.")
    boxes = [
        hosted
        for hosted in call.service.boxes.values()
        if request.sandbox in (None, hosted.lease.id) and request.user in (None, hosted.account.name)
    ]
    summaries = [hosted.summary() for hosted in boxes]
    for hosted in boxes:
        hosted.account.audit("stopped", hosted.lease.id, detail=f"by {call.identity.name}")
        hosted.end("an administrator stopped it")
    await asyncio.gather(*(hosted.gone.wait() for hosted in boxes))
    return summaries


async def usage(call: ServiceCall, request: s.AdminQuery) -> list[s.UserUsage]:
    """Return each user's usage, for an administrator."""
    await call.service.flush()
    return await asyncio.to_thread(call.service.database.usage, day_of(request.since), request.user)


async def audit(call: ServiceCall, request: s.AdminQuery) -> list[s.AuditEntry]:
    """Return one page of the audit log, for an administrator."""
    if not request.after:
        await call.service.flush()
    return await asyncio.to_thread(call.service.database.audit, request.since, request.user, request.after)


async def requests(call: ServiceCall, request: s.AdminQuery) -> list[s.AccessRequestRecord]:
    """List the access requests, for an administrator."""
    accounts = (account for account in call.service.accounts if request.user in (None, account.name))
    return [record for account in accounts for record in account.access_requests.values()]


async def grant(call: ServiceCall, request: s.AnswerAccessRequest) -> s.AccessRequestRecord:
    """Add a rule to one user's ceiling."""
    return await _answer_request(call, request, "granted", "It is within your ceiling now, and `net allow` opens it.")


async def reject(call: ServiceCall, request: s.AnswerAccessRequest) -> s.AccessRequestRecord:
    """Turn down a request, or take back a grant."""
    return await _answer_request(call, request, "rejected", "")


async def _answer_request(
    call: ServiceCall, request: s.AnswerAccessRequest, state: str, advice: str
) -> s.AccessRequestRecord:
    service = call.service
    rule = str(argument("rule", parse_entry, request.rule))
    used = await asyncio.to_thread(service.database.usage, day_of(0))
    known = {account.name for account in service.accounts} | {usage.user for usage in used}
    if request.user not in known:
        similar = difflib.get_close_matches(request.user, known, n=1)
        hint = f"Did you mean {quoted(similar[0])}?" if similar else "Give the user's name first, and then the rule."
        raise SandboxError("not_found", f"No user {quoted(request.user)} has used this shared gateway.", hint)
    account = service.account(request.user)
    reason = account.access_requests[rule].reason if rule in account.access_requests else ""
    record = s.AccessRequestRecord(account.name, rule, reason, state, time.time(), call.identity.name)
    await to_thread_uncancellable(service.database.save_access_request, record)
    account.access_requests[rule] = record
    account.audit(state, subject=rule, detail=f"by {call.identity.name}")
    boxes = service.boxes_of(account.name)
    service.apply_policies(boxes)
    for hosted in boxes:
        hosted.send_event(s.RemoteEvent(notice=f"An administrator has {state} {rule}. {advice}".strip()))
    return record
