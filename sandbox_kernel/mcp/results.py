"""Turning a reply or an error into a tool's result: the text that the other faces show, and the same as data.

Images and other displays come from the guest, so they are checked and limited. To fit a reply into a model's
context, each long value keeps its start and end, and every cut is reported.
"""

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
from .mcp_client import McpClient

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 600_000
"""The limit for all images of a result. In Base64, with the text, it then fits a client's 1 MiB message."""

# A model's API refuses a whole request for one image that is not what it claims to be.
_IMAGE_SIGNATURES = {"image/png": rb"\x89PNG\r\n\x1a\n", "image/jpeg": rb"\xff\xd8\xff", "image/gif": rb"GIF8[79]a"}
_TEXT_TYPES = ("text/plain", "text/markdown", "application/json")

MAX_NOTICES = 10

MAX_BYTES = 30_000
"""The limit for a result's text, and separately for its structured content."""
MAX_DEPTH = 20
_MIN_VALUE_BYTES = 200
"""No value is cut shorter than this. If there are too many values for that, whole ones are left out."""
_UNLIMITED = 1 << 60
_GAP = re.compile(rb"\n\[\xe2\x80\xa6 ([0-9][0-9,]{0,24}) bytes cut \xe2\x80\xa6\]\n")


def _separate_images(outputs: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[ImageContent], list[str]]:
    """Return the outputs with only their text forms, their images, and notices about images that were left out."""
    kept: list[dict[str, Any]] = []
    images: list[ImageContent] = []
    notices = []
    free_bytes = MAX_IMAGE_BYTES
    for output in outputs:
        text_forms = {kind: output[kind] for kind in _TEXT_TYPES if kind in output}
        other_kinds = sorted(output.keys() - _TEXT_TYPES)[:10]
        kept.append(text_forms | dict.fromkeys(other_kinds, "[left out]"))
        kind = next((kind for kind in _IMAGE_SIGNATURES if kind in output), None)
        if kind is None:
            continue
        data = _decode_image(kind, output[kind])
        if data is None:
            notices.append(f"An image was left out: it is not valid {kind}.")
        elif len(data) > free_bytes or len(images) == MAX_IMAGES:
            notices.append(
                f"An image was left out: a result holds {MAX_IMAGES}, and {MAX_IMAGE_BYTES // 1000} kB. "
                "Show fewer or smaller ones."
            )
        else:
            free_bytes -= len(data)
            images.append(ImageContent(data=base64.b64encode(data).decode(), mime_type=kind))
            kept[-1][kind] = f"[image {len(images)}]"
    return kept, images, list(dict.fromkeys(notices))


def _decode_image(kind: str, value: object) -> bytes | None:
    try:
        data = base64.b64decode(value) if isinstance(value, str) else b""
    except ValueError:
        return None
    return data if re.match(_IMAGE_SIGNATURES[kind], data) else None


def result(operation: Operation[Any, Any], reply: object, notices: Sequence[str] = ()) -> CallToolResult:
    """Make a tool's result from a reply.

    Notices are not cut with the rest, so a flood of output cannot hide a denial.
    """
    reply_data = msgspec.to_builtins(reply)
    images = list[ImageContent]()
    notices = [*notices, *reply_data.get("notices", ())]
    if operation is RUN_CODE:
        reply_data["outputs"], images, left_out = _separate_images(reply_data["outputs"])
        notices += left_out
    notices = [printable(notice, 600) for notice in dict.fromkeys(notices)][-MAX_NOTICES:]
    if "notices" in reply_data:
        reply_data["notices"] = []
    data = fit(reply_data)
    view = VIEWS.get(operation.name)
    text = str(view(data)) if view else msgspec.json.encode(data).decode()
    lines = [cut(text, MAX_BYTES + 2000), *(f"[sandbox] {notice}" for notice in notices)]
    if isinstance(reply, JobLog):
        lines.append(f"[{printable(describe_job(data['job']))}]")
    if "cut" in data:
        lines.append(f"[cut] {'; '.join(data['cut'])}. Ask for a smaller part to see the rest.")
    content = TextContent(text="\n".join(filter(None, lines)) or "[done, with no output]")
    if notices:
        data["notices"] = notices
    return CallToolResult(content=[content, *images], structured_content=data)


def failure(error: SandboxError) -> CallToolResult:
    parts = {key: cut(text, MAX_BYTES // 3) for key, text in error.to_json().items()}
    text = printable("Error ({reason}): {message}\n{hint}".format_map(parts).rstrip(), MAX_BYTES, keep="\n\t")
    return CallToolResult(content=[TextContent(text=text)], structured_content={"error": parts}, is_error=True)


async def denials_during(client: McpClient, sandbox: object, log: JobLog) -> list[str]:
    """Return a notice for each connection that was blocked while a job ran.

    No call waits for a job, so no reply has carried these. They come from the sandbox's connection log.
    """
    job = log.job
    notices = []
    with contextlib.suppress(SandboxError):
        status = await client.invoke(STATUS, {"sandbox": sandbox})
        for entry in (await client.invoke(NET_LOG, {"sandbox": status.id, "limit": 200})).entries:
            is_after = job.state != "running" and entry.first > job.started + job.duration + 1
            if entry.decision == "blocked" and entry.last >= job.started and not is_after:
                with contextlib.suppress(ValueError):
                    rule = entry_for(parse_endpoint(f"{entry.host}:{entry.port or 443}"))
                    hint = NetworkPolicy(sandbox=status.name).how_to_allow(rule)
                    notice = f"Blocked while it ran: {rule} ({entry.reason})."
                    can_be_granted = entry.reason in (*GRANTABLE, "revoked")
                    notices.append(f"{notice} {hint}" if can_be_granted else notice)
    return notices


def cut(text: str, limit: int) -> str:
    """Cut the middle out of a text that is over `limit` bytes. The count in the marker includes earlier cuts there."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return text
    half = max(limit - 40, 2) // 2
    start = data[:half].decode(errors="ignore")
    end = data[-half:].decode(errors="ignore")
    middle = data[len(start.encode()) : len(data) - len(end.encode())]
    omitted = len(middle) + sum(int(gap[1].replace(b",", b"")) - len(gap[0]) for gap in _GAP.finditer(middle))
    return f"{start}\n[… {omitted:,} bytes cut …]\n{end}"


def fit(reply: dict[str, Any], limit: int = MAX_BYTES) -> dict[str, Any]:
    """Shrink a reply to about `limit` bytes. If anything is cut, add the key `cut`, with a line for each part."""
    notes: list[str] = []
    fitted: dict[str, Any] = _fit(reply, limit, (), notes)
    return fitted | {"cut": list(dict.fromkeys(notes))[:10]} if notes else fitted


def _fit(value: Any, limit: int, path: tuple[str, ...], notes: list[str]) -> Any:
    where = printable(".".join(path[:3]), 60)
    if isinstance(value, str):
        room = limit * len(value.encode()) // _size(value)  # JSON needs six bytes for a control character
        if _size(value) > limit and (kept := cut(value, max(room, _MIN_VALUE_BYTES))) != value:
            notes.append(f"{where}: its middle was cut")
            return kept
    if not isinstance(value, dict | list):
        return value
    if len(path) >= MAX_DEPTH:
        notes.append(f"{where}: it is nested too deeply")
        return None
    if isinstance(value, dict):
        items = [(cut(key, _MIN_VALUE_BYTES), item) for key, item in value.items()]
    else:
        items = [("", item) for item in value]
    sizes = [len(key) + _size(item) for key, item in items]
    # Keep every field of the reply and of its records, because the view reads them.
    if sum(sizes) > limit and (len(items) > 64 or isinstance(value, list) or len(path) > 2):
        head = _count_that_fit(sizes, limit // 2) or 1
        tail = _count_that_fit(sizes[head:][::-1], limit // 2)
        if left_out := len(items) - head - tail:
            notes.append(f"{where}: {left_out:,} of {len(items):,} entries were left out, after the first {head}")
            del items[head : head + left_out], sizes[head : head + left_out]
    share = _fair_share(sizes, limit)
    fitted = [
        (key, _fit(item, share - len(key) if size > share else _UNLIMITED, (*path, key or "*"), notes))
        for (key, item), size in zip(items, sizes, strict=True)
    ]
    return dict(fitted) if isinstance(value, dict) else [item for _, item in fitted]


def _size(value: object) -> int:
    return len(msgspec.json.encode(value)) + 4


def _count_that_fit(sizes: list[int], limit: int) -> int:
    """Return how many of the first items fit in `limit`, if each is cut to at most a quarter of it."""
    most = max(limit // 4, _MIN_VALUE_BYTES)
    for count, size in enumerate(sizes):
        limit -= min(size, most)
        if limit < 0:
            return count
    return len(sizes)


def _fair_share(sizes: list[int], limit: int) -> int:
    """Return the most that one item may use, once all smaller items have got what they need."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > limit:
            return limit // left
        limit -= size
    return max(sizes, default=0)
