"""Replies about ports and previews."""

from __future__ import annotations

from typing import Any

from ..text import printable
from .formatting import View, format_table


def exposed(found: dict[str, Any]) -> str:
    counts = f" Connections: {found['open']} open, {found['total']} in all." if found["total"] else ""
    return f"127.0.0.1:{found['host_port']} leads to port {found['port']} of the sandbox.{counts}"


def unexposed(ended: dict[str, Any]) -> str:
    cut = f" Connections cut: {ended['closed']}." if ended["closed"] else ""
    return f"Port {ended['port']} is no longer exposed.{cut}"


PREVIEW_TYPE = "application/vnd.sandbox-kernel.preview+json"
"""An output that shows a preview. It holds `id` and `port`, and never an address, which the notebook would keep."""


def ports(found: dict[str, Any]) -> str:
    listening = {one["port"]: one for one in found["listening"]}
    ways = [(one["port"], _way(one)) for one in found["previews"]]
    ways += [
        (one["port"], f"127.0.0.1:{one['host_port']} ({one['open']} open, {one['total']} in all)")
        for one in found["exposed"]
    ]

    def row(port: int) -> tuple[str, ...]:
        one = listening.get(port, {"address": "-", "pid": None, "command": "(nothing listens)"})
        shown = "  ".join(way for at, way in ways if at == port)
        return str(port), one["address"], str(one["pid"] or "-"), one["command"][:60], shown

    numbers = sorted({*listening, *(port for port, _ in ways)})
    if not numbers:
        return "Nothing listens in the sandbox."
    notes = dict.fromkeys(printable(note) for one in found["previews"] for note in one["notes"])
    return "\n".join([format_table([("PORT", "ADDRESS", "PID", "COMMAND", "SHOWN AS"), *map(row, numbers)]), *notes])


def _way(preview: dict[str, Any]) -> str:
    kind = "a public link" if preview["public"] else "a preview"
    return f"{preview['url']}{' (public)' * preview['public']}" if preview["url"] else kind


def preview(found: dict[str, Any]) -> str:
    where = f"A preview of port {found['port']}. Open it in Jupyter, at sandbox/open/{found['id']} below its base URL."
    return "\n".join(map(printable, [found["url"] or where, *found["notes"]]))


def as_output(found: dict[str, Any]) -> dict[str, Any]:
    text = preview({**found, "url": None, "notes": []})
    return {"text/plain": text, PREVIEW_TYPE: {"id": found["id"], "port": found["port"]}}


def ended(found: dict[str, Any]) -> str:
    return f"Ended the preview of port {found['port']}." + f" Connections cut: {found['closed']}." * bool(
        found["closed"]
    )


VIEWS: dict[str, View] = {
    "expose": exposed,
    "unexpose": unexposed,
    "ports": ports,
    "preview": preview,
    "unpreview": ended,
}
