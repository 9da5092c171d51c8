"""Views of the replies about the network, secrets and ports."""

from __future__ import annotations

from collections.abc import Sequence

from ..text import printable
from .formatting import Reply, Table, View, format_table, format_time, join_lines

_RULE_LABELS = {
    "allowed": "allow_net",
    "granted_for_folder": "granted for the folder",
    "granted": "granted",
    "granted_once": "granted once",
    "for_secrets": "for secrets",
    "denied": "deny_net",
    "revoked": "revoked",
}

PREVIEW_TYPE = "application/vnd.sandbox-kernel.preview+json"
"""The output that shows a preview. It holds `id` and `port` but no address, which the notebook's file would keep."""

_NOT_LISTENING = {"address": "-", "pid": None, "command": "(nothing listens)"}


def status(reply: Reply) -> str:
    if reply["locked"]:
        return f"The network of {reply['sandbox']} is locked: it reaches nothing, for the rest of its life."
    rows = [
        (label, ", ".join(reply[key]) or "nothing")
        for key, label in _RULE_LABELS.items()
        if reply[key] or key == "allowed"
    ]
    rows += [(f"{name} (downloads)", ", ".join(rules) or "nothing") for name, rules in reply["presets"].items()]
    rows += [("ceiling", ", ".join(rules) or "nothing") for rules in reply["ceilings"]]
    rows.append(("on_deny", reply["on_deny"]))
    if reply["proxy"]:
        rows.append(("proxy", reply["proxy"]))
    if reply["parent"]:
        rows.append(("within", f"the network of {reply['parent']}"))
    rows += [("link", _peer_link(link)) for link in reply["links"]]
    rows += [("open", f"{entry['host']} ({entry['connections']})") for entry in reply["open"]]
    rows += [("requested", request["rule"]) for request in reply["requests"]]
    return format_table(rows)


def _peer_link(link: Reply) -> str:
    remarks = ", by the spawn policy" if link["by"] == "family" else ""
    if link["blocked"]:
        remarks += " (blocked)"
    return f"{link['source'] or 'another sandbox'} -> {link['target']} at {link['host']}:{link['port']}{remarks}"


def changed(reply: Reply) -> str:
    closed = [f"Connections closed: {reply['closed']}"] if reply["closed"] else []
    return "\n".join([status(reply["status"]), *closed, *map(printable, reply["notes"])])


def requests(statuses: Sequence[Reply]) -> str:
    rows = [
        (reply["sandbox"], request["rule"], str(request["held"]), repr(request["reason"]) if request["reason"] else "")
        for reply in statuses
        for request in reply["requests"]
    ]
    return format_table([("SANDBOX", "RULE", "HELD", "THE CODE SAYS"), *rows]) if rows else "No requests are waiting."


def log(reply: Reply) -> str | Table:
    def row(entry: Reply) -> tuple[str, ...]:
        return (
            format_time(entry["first"], "%m-%d %H:%M:%S"),
            "-" if entry["cell"] is None else f"[{entry['cell']}]",
            f"{entry['host']}:{entry['port']}" if entry["port"] else entry["host"],
            entry["decision"],
            *(f"{entry[key]:,}" for key in ("count", "sent", "received")),
            ", ".join(entry["secrets"]),
            entry["reason"],
        )

    heading = "TIME", "CELL", "HOST", "DECISION", "COUNT", "SENT", "RECEIVED", "SECRETS", "REASON"
    return Table(heading, map(row, reply["entries"])) if reply["entries"] else "No connections are on record."


def secrets(reply: Reply) -> str | Table:
    def row(secret: Reply) -> tuple[str, ...]:
        extra_places = [*secret["headers"], *(place for place in ("query", "body") if secret[place])]
        restrictions = [*secret["methods"], *secret["paths"]]
        return (
            secret["name"],
            ", ".join(secret["hosts"]),
            " ".join(restrictions),
            " ".join(extra_places),
            secret["source"],
        )

    heading = "NAME", "HOSTS", "ONLY FOR", "ALSO IN", "SOURCE"
    rows = list(map(row, reply["secrets"]))
    if not (reply["keys"] or reply["hidden"] or reply["notes"]):
        return Table(heading, rows) if rows else "No secrets."
    parts = [format_table([heading, *rows])] if rows else []
    if reply["keys"]:
        parts.append(format_table([("KEY", "FILE", "STATE", "HOSTS"), *map(_key_row, reply["keys"])]))
    if reply["hidden"]:
        parts.append(printable(f"Hidden: {', '.join(reply['hidden'])}"))
    return "\n\n".join([*parts, *map(printable, reply["notes"])])


def _key_row(key: Reply) -> tuple[str, ...]:
    hosts = (f"{host} (not allowed)" if host in key["blocked"] else host for host in key["hosts"])
    return key["name"], key["file"], key["state"], ", ".join(hosts)


def grants(reply: Reply) -> str | Table:
    rows = [(grant["profile"], grant["rule"]) for grant in reply["grants"]]
    return Table(("PROFILE", "RULE"), rows) if rows else printable(f"{reply['folder']} has no grants.")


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
    "net-status": status,
    "net-log": log,
    "net-suggest": lambda reply: str(reply["toml"]),
    "net-request": lambda reply: join_lines(*reply["notes"]),
    "net-grants": grants,
    **{f"net-{verb}": changed for verb in ("grant", "reject", "allow", "deny", "revoke", "lock", "link", "unlink")},
    **{f"secrets-{verb}": secrets for verb in ("list", "set", "unset", "bind", "reveal", "forget")},
    "ports": ports,
    "preview": preview,
    "unpreview": lambda reply: f"Ended the preview of port {reply['port']}.{_connections_cut(reply)}",
    "expose": exposed,
    "unexpose": lambda reply: f"Port {reply['port']} is no longer exposed.{_connections_cut(reply)}",
}
