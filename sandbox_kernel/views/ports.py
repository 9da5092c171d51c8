"""Views of the replies about listening ports, previews and forwarded ports."""

from __future__ import annotations

from ..text import printable
from .formatting import Reply, View, format_table, join_lines

PREVIEW_TYPE = "application/vnd.sandbox-kernel.preview+json"
"""The output that shows a preview. It holds `id` and `port` but no address, which the notebook's file would keep."""

_NOT_LISTENING = {"address": "-", "pid": None, "command": "(nothing listens)"}


def ports(reply: Reply) -> str:
    listeners = {listener["port"]: listener for listener in reply["listening"]}
    routes: dict[int, list[str]] = {port: [] for port in listeners}
    for item in reply["previews"]:
        routes.setdefault(item["port"], []).append(_preview_label(item))
    for item in reply["exposed"]:
        label = f"127.0.0.1:{item['host_port']} ({item['open']} open, {item['total']} in all)"
        routes.setdefault(item["port"], []).append(label)
    if not routes:
        return "Nothing listens in the sandbox."
    rows = [("PORT", "ADDRESS", "PID", "COMMAND", "SHOWN AS")]
    for port, labels in sorted(routes.items()):
        listener = listeners.get(port, _NOT_LISTENING)
        pid = str(listener["pid"] or "-")
        rows.append((str(port), listener["address"], pid, listener["command"][:60], "  ".join(labels)))
    notes = dict.fromkeys(printable(note) for item in reply["previews"] for note in item["notes"])
    return "\n".join([format_table(rows), *notes])


def _preview_label(reply: Reply) -> str:
    if reply["public"]:
        return f"{reply['url']} (public)" if reply["url"] else "a public link"
    return str(reply["url"] or "a preview")


def preview(reply: Reply) -> str:
    where = f"A preview of port {reply['port']}. Open it in Jupyter, at sandbox/open/{reply['id']} below its base URL."
    return join_lines(reply["url"] or where, *reply["notes"])


def preview_output(reply: Reply) -> Reply:
    """Return the MIME bundle that shows a preview in a notebook."""
    text = preview({**reply, "url": None, "notes": []})
    return {"text/plain": text, PREVIEW_TYPE: {"id": reply["id"], "port": reply["port"]}}


def exposed(reply: Reply) -> str:
    counts = f" Connections: {reply['open']} open, {reply['total']} in all." if reply["total"] else ""
    return f"127.0.0.1:{reply['host_port']} leads to port {reply['port']} of the sandbox.{counts}"


def _connections_cut(reply: Reply) -> str:
    return f" Connections cut: {reply['closed']}." if reply["closed"] else ""


VIEWS: dict[str, View] = {
    "ports": ports,
    "preview": preview,
    "unpreview": lambda reply: f"Ended the preview of port {reply['port']}.{_connections_cut(reply)}",
    "expose": exposed,
    "unexpose": lambda reply: f"Port {reply['port']} is no longer exposed.{_connections_cut(reply)}",
}
