"""Reading and following events. They come from the record, so that other gateways' are among them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from ...api import messages as m
from ...api import telemetry as i
from ...errors import SandboxError
from ...policy.access import authorize
from ...policy.values import parse_duration
from ...store import history_queries
from ...text import quoted
from ..call import Call, argument, pair
from . import commands

_POLL = 0.25


async def of_one(call: Call, request: i.ReadEvents) -> i.Events:
    wanted, insight, sandbox = _selection(call, request), call.gateway.insight, call.addressed
    if sandbox:
        wanted = replace(wanted, sandbox=sandbox.identity.id, agent=None)
        if gauge := insight.account(sandbox).running:
            await gauge.sample(1)  # a limit may have acted a moment ago
    elif reference := request.sandbox:
        id = await insight.recorder.read(lambda history: history_queries.latest_id(history, wanted.owner, reference))
        if id is None:
            hint = "`jupyter sandbox usage` lists those that there is one of."
            raise SandboxError("not_found", f"There is no record of a sandbox {quoted(reference)}.", hint)
        wanted = replace(wanted, sandbox=id)
    elif request.folder:
        wanted = replace(wanted, folder=await asyncio.to_thread(os.path.realpath, request.folder))
    else:
        raise SandboxError("bad_request", "No sandbox is named.", "Name a sandbox, or a folder.")

    def goes_on() -> bool:
        if sandbox is None:
            return wanted.folder is not None
        if refusal := authorize(call.principal, i.EVENTS, sandbox.target):  # it has been taken back
            raise refusal
        return sandbox.identity.id in call.gateway.sandboxes

    return await _read(call, request, wanted, goes_on, as_items=request.follow and request.stream)


async def of_all(call: Call, request: i.FollowEvents) -> i.Events:
    return await _read(call, request, _selection(call, request), lambda: True, as_items=request.follow)


async def _read(
    call: Call,
    request: i.ReadEvents | i.FollowEvents,
    wanted: history_queries.EventFilter,
    goes_on: Callable[[], bool],
    as_items: bool,
) -> i.Events:
    recorder, seconds = call.gateway.insight.recorder, commands.seconds(request.timeout)
    deadline = None if seconds is None else time.monotonic() + seconds
    limit, after = request.limit, request.after
    # An agent's view depends on what is shared with it, which is in the record too.
    if recorder.has_events or wanted.agent:
        await call.gateway.insight.save()
    is_first = True
    while True:
        written, is_last = recorder.written, not goes_on()
        page = await recorder.read(lambda history: history_queries.read_events(history, wanted, limit, after))  # noqa: B023
        if as_items:
            if is_first:
                await call.emit(m.Event(ready=True))
            for event in page.events:
                await call.emit(m.Event(item=event))
        elif page.events or not request.follow:
            return page
        is_behind = after is not None and len(page.events) == limit
        if (is_last and not is_behind) or (deadline is not None and time.monotonic() >= deadline):
            return i.Events([], page.cursor)
        if not is_behind:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(written.wait(), _POLL)
        limit, after, is_first = i.MAX_PAGE if as_items or not limit else limit, page.cursor, False


def _selection(call: Call, request: i.ReadEvents | i.FollowEvents) -> history_queries.EventFilter:
    since = None if request.since is None else argument("`since`", _moment, request.since)
    return history_queries.EventFilter(call.principal.owner, call.principal.agent, kinds=request.kind, since=since)


def _moment(text: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(text.strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    raise ValueError(f'{quoted(text)} is neither a time ago such as "10m" nor a date such as "2030-01-31T09:00Z"')


HANDLERS = [pair(i.EVENTS, of_one), pair(i.ALL_EVENTS, of_all)]
