"""A reply or an error as a tool's result: the text that the other faces show, and the same as data."""

import base64
import contextlib
import re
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
from . import truncation
from .mcp_client import McpClient

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 600_000
"""Of all together. In Base64, and with the text, a result then fits the 1 MiB that clients take in one message."""

# A model's API refuses a whole request for one image that is not what it claims to be.
_BEGINNINGS = {"image/png": rb"\x89PNG\r\n\x1a\n", "image/jpeg": rb"\xff\xd8\xff", "image/gif": rb"GIF8[79]a"}
_READABLE = ("text/plain", "text/markdown", "application/json")


def _separate_images(outputs: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[ImageContent], list[str]]:
    """The outputs with only their readable forms, their images, and a notice for each kind that was left out."""
    kept, images, notices, room = [], list[ImageContent](), [], MAX_IMAGE_BYTES
    for output in outputs:
        others = sorted(output.keys() - _READABLE)[:10]
        kept.append({kind: output[kind] for kind in _READABLE if kind in output} | dict.fromkeys(others, "[left out]"))
        if (kind := next((kind for kind in _BEGINNINGS if kind in output), None)) is None:
            continue
        if (data := _decoded(kind, output[kind])) is None:
            notices.append(f"An image was left out: it is not valid {kind}.")
        elif len(data) > room or len(images) == MAX_IMAGES:
            notices.append(
                f"An image was left out: a result holds {MAX_IMAGES}, and {MAX_IMAGE_BYTES // 1000} kB. "
                "Show fewer or smaller ones."
            )
        else:
            room -= len(data)
            images.append(ImageContent(data=base64.b64encode(data).decode(), mime_type=kind))
            kept[-1][kind] = f"[image {len(images)}]"
    return kept, images, list(dict.fromkeys(notices))


def _decoded(kind: str, value: object) -> bytes | None:
    try:
        data = base64.b64decode(value) if isinstance(value, str) else b""
    except ValueError:
        return None
    return data if re.match(_BEGINNINGS[kind], data) else None


MAX_NOTICES = 10


def result(operation: Operation[Any, Any], reply: object, notices: Sequence[str] = ()) -> CallToolResult:
    """Notices are kept apart from the rest, so that no flood of output can push a denial out."""
    found, shown = msgspec.to_builtins(reply), list[ImageContent]()
    notices = [*notices, *found.get("notices", ())]
    if operation is RUN_CODE:
        found["outputs"], shown, left_out = _separate_images(found["outputs"])
        notices += left_out
    notices = [printable(notice, 600) for notice in dict.fromkeys(notices)][-MAX_NOTICES:]
    data = truncation.fit(found | {"notices": []} if "notices" in found else found)
    view = VIEWS.get(operation.name)
    text = str(view(data)) if view else msgspec.json.encode(data).decode()
    lines = [truncation.cut(text, truncation.MAX_BYTES + 2000), *(f"[sandbox] {notice}" for notice in notices)]
    lines += [f"[{printable(describe_job(data['job']))}]"] if isinstance(reply, JobLog) else []
    lines += [f"[cut] {'; '.join(data['cut'])}. Ask for a smaller part to see the rest."] if "cut" in data else []
    content = TextContent(text="\n".join(filter(None, lines)) or "[done, with no output]")
    return CallToolResult(
        content=[content, *shown], structured_content=data | {"notices": notices} if notices else data
    )


def failure(error: SandboxError) -> CallToolResult:
    parts = {key: truncation.cut(text, truncation.MAX_BYTES // 3) for key, text in error.to_json().items()}
    text = printable(
        "Error ({reason}): {message}\n{hint}".format_map(parts).rstrip(), truncation.MAX_BYTES, keep="\n\t"
    )
    return CallToolResult(content=[TextContent(text=text)], structured_content={"error": parts}, is_error=True)


async def denials_during(agent: McpClient, sandbox: object, log: JobLog) -> list[str]:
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
