"""The calls of an administrator."""

import asyncio
import difflib
import time

from ..aio import to_thread_uncancellable
from ..api import shared as s
from ..errors import SandboxError
from ..gateway.call import argument
from ..policy.rules import parse_entry
from ..text import quoted
from .call import Call
from .records import day_of


async def sandboxes(call: Call, request: s.Among) -> list[s.Running]:
    found = (each.described() for each in call.service.running.values())
    return [each for each in found if request.user in (None, each.user)]


async def stop(call: Call, request: s.Stop) -> list[s.Running]:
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


async def usage(call: Call, request: s.Among) -> list[s.Use]:
    await call.service.write()
    return await asyncio.to_thread(call.service.records.usage, day_of(request.since), request.user)


async def audit(call: Call, request: s.Among) -> list[s.Entry]:
    """One page."""
    if not request.after:
        await call.service.write()
    return await asyncio.to_thread(call.service.records.audit, request.since, request.user, request.after)


async def requests(call: Call, request: s.Among) -> list[s.Appeal]:
    accounts = (each for each in call.service.accounts if request.user in (None, each.name))
    return [appeal for account in accounts for appeal in account.appeals.values()]


async def grant(call: Call, request: s.Answer) -> s.Appeal:
    return await _answer(call, request, "granted", "It is within your ceiling now, and `net allow` opens it.")


async def reject(call: Call, request: s.Answer) -> s.Appeal:
    """It takes back a grant too."""
    return await _answer(call, request, "rejected", "")


async def _answer(call: Call, request: s.Answer, state: str, advice: str) -> s.Appeal:
    service, rule = call.service, str(argument("rule", parse_entry, request.rule))
    used = await asyncio.to_thread(service.records.usage, day_of(0))
    if request.user not in (known := {each.name for each in service.accounts} | {use.user for use in used}):
        close = difflib.get_close_matches(request.user, known, n=1)
        hint = f"Did you mean {quoted(close[0])}?" if close else "Give the user's name first, and then the rule."
        raise SandboxError("not_found", f"No user {quoted(request.user)} has used this shared gateway.", hint)
    account = service.account(request.user)
    reason = account.appeals[rule].reason if rule in account.appeals else ""
    appeal = s.Appeal(account.name, rule, reason, state, time.time(), call.member.name)
    await to_thread_uncancellable(service.records.keep_appeal, appeal)
    account.appeals[rule] = appeal
    account.note(state, subject=rule, detail=f"by {call.member.name}")
    service.apply(boxes := service.boxes_of(account.name))
    for running in boxes:
        running.tell(s.News(notice=f"An administrator has {state} {rule}. {advice}".strip()))
    return appeal
