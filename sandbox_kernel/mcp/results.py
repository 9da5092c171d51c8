"""A reply or an error as a tool's result: the text that the other faces show, and the same as data."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
from mcp_types import CallToolResult, ImageContent, TextContent

from ..api.commands import JobLog
from ..api.kernels import RUN_CODE
from ..api.lifecycle import STATUS
from ..api.network import NET_LOG
from ..api.operation import Operation
from ..errors import SandboxError
from ..policy.hosts import parse_endpoint
from ..policy.network import GRANTABLE, NetworkPolicy, entry_for
from ..text import printable
from ..views import VIEWS
from ..views.commands import job as describe_job
from . import bounds, images
from .agent import Agent

MAX_NOTICES = 10


def result(operation: Operation[Any, Any], reply: object, notices: Sequence[str] = ()) -> CallToolResult:
    """Notices are kept apart from the rest, so that no flood of output can push a denial out."""
    found, shown = msgspec.to_builtins(reply), list[ImageContent]()
    notices = [*notices, *found.get("notices", ())]
    if operation is RUN_CODE:
        found["outputs"], shown, left_out = images.separate(found["outputs"])
        notices += left_out
    notices = [printable(notice, 600) for notice in dict.fromkeys(notices)][-MAX_NOTICES:]
    data = bounds.fit(found | {"notices": []} if "notices" in found else found)
    view = VIEWS.get(operation.name)
    text = str(view(data)) if view else msgspec.json.encode(data).decode()
    lines = [bounds.cut(text, bounds.MAX_BYTES + 2000), *(f"[sandbox] {notice}" for notice in notices)]
    lines += [f"[{printable(describe_job(data['job']))}]"] if isinstance(reply, JobLog) else []
    lines += [f"[cut] {'; '.join(data['cut'])}. Ask for a smaller part to see the rest."] if "cut" in data else []
    content = TextContent(text="\n".join(filter(None, lines)) or "[done, with no output]")
    return CallToolResult(
        content=[content, *shown], structured_content=data | {"notices": notices} if notices else data
    )


def failure(error: SandboxError) -> CallToolResult:
    parts = {key: bounds.cut(text, bounds.MAX_BYTES // 3) for key, text in error.to_json().items()}
    text = printable("Error ({reason}): {message}\n{hint}".format_map(parts).rstrip(), bounds.MAX_BYTES, keep="\n\t")
    return CallToolResult(content=[TextContent(text=text)], structured_content={"error": parts}, is_error=True)


async def denials_during(agent: Agent, sandbox: object, log: JobLog) -> list[str]:
    """Nobody waits for a job, so nobody was told. The sandbox's record of connections has them."""
    job, found = log.job, []
    with contextlib.suppress(SandboxError):
        status = await agent.invoke(STATUS, {"sandbox": sandbox})
        for entry in (await agent.invoke(NET_LOG, {"sandbox": status.id, "limit": 200})).entries:
            is_after = job.state != "running" and entry.first > job.started + job.duration + 1
            if entry.decision == "blocked" and entry.last >= job.started and not is_after:
                with contextlib.suppress(ValueError):
                    rule = entry_for(parse_endpoint(f"{entry.host}:{entry.port or 443}"))
                    hint = NetworkPolicy(sandbox=status.name).how_to_allow(rule)
                    can_be_granted = entry.reason in (*GRANTABLE, "revoked")
                    found.append(f"Blocked while it ran: {rule} ({entry.reason})." + f" {hint}" * can_be_granted)
    return found
