"""Reading the record of connections."""

import asyncio
import os

from ...api import messages as m
from ...api import network as n
from ...api.network import NET_LOG, NET_SUGGEST
from ...errors import SandboxError
from ...store.net_log import MAX_ROWS
from ...text import quoted
from ..call import Call, pair
from ..network.suggestion import suggest_rules


async def read(call: Call, request: n.ReadLog) -> n.NetLog:
    return n.NetLog(await _entries(call, request, request.limit))


async def suggest(call: Call, request: m.HistoricalRequest) -> n.Suggestion:
    return await asyncio.to_thread(suggest_rules, await _entries(call, request, MAX_ROWS))


async def _entries(call: Call, request: m.HistoricalRequest, limit: int) -> list[n.LogEntry]:
    log = call.gateway.net_log
    if sandbox := call.addressed:
        async with sandbox.reading:
            await sandbox.network.journal.flush()
            return await asyncio.to_thread(log.of_sandbox, sandbox.identity.id, limit)
    for sandbox in list(call.gateway.sandboxes.values()):
        await sandbox.network.journal.flush()
    if request.sandbox and (id := await asyncio.to_thread(log.latest_id, request.sandbox)):
        return await asyncio.to_thread(log.of_sandbox, id, limit)
    if request.folder:
        return await asyncio.to_thread(log.of_folder, os.path.realpath(request.folder), limit)
    raise SandboxError(
        "not_found",
        f"The log has no sandbox {quoted(request.sandbox or '')}.",
        "It may have made no connection. To name a folder instead, write it as ./NAME.",
    )


HANDLERS = [pair(NET_LOG, read), pair(NET_SUGGEST, suggest)]
