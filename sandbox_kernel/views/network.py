"""Replies about the network and secrets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..text import printable
from .formatting import Table, View, format_table, format_time

_LISTS = {
    "allowed": "allow_net",
    "granted_for_folder": "granted for the folder",
    "granted": "granted",
    "granted_once": "granted once",
    "for_secrets": "for secrets",
    "denied": "deny_net",
    "revoked": "revoked",
}


def status(found: dict[str, Any]) -> str:
    if found["locked"]:
        return f"The network of {found['sandbox']} is locked: it reaches nothing, for the rest of its life."
    rows = [
        (label, ", ".join(found[key]) or "nothing") for key, label in _LISTS.items() if found[key] or key == "allowed"
    ]
    rows += [(f"{name} (downloads)", ", ".join(rules) or "nothing") for name, rules in found["presets"].items()]
    rows += [("ceiling", ", ".join(rules) or "nothing") for rules in found["ceilings"]]
    rows += [("on_deny", found["on_deny"]), *([("proxy", found["proxy"])] if found["proxy"] else [])]
    rows += [("within", f"the network of {found['parent']}")] if found["parent"] else []
    rows += [("link", _link(link)) for link in found["links"]]
    rows += [("open", f"{entry['host']} ({entry['connections']})") for entry in found["open"]]
    rows += [("requested", request["rule"]) for request in found["requests"]]
    return format_table(rows)


def _link(link: dict[str, Any]) -> str:
    remarks = ", by the spawn policy" * (link["by"] == "family") + " (blocked)" * link["blocked"]
    return f"{link['source'] or 'another sandbox'} -> {link['target']} at {link['host']}:{link['port']}{remarks}"


def changed(outcome: dict[str, Any]) -> str:
    closed = [f"Connections closed: {outcome['closed']}"] if outcome["closed"] else []
    return "\n".join([status(outcome["status"]), *closed, *map(printable, outcome["notes"])])


def requests(statuses: Sequence[dict[str, Any]]) -> str:
    rows = [
        (found["sandbox"], request["rule"], str(request["held"]), repr(request["reason"]) if request["reason"] else "")
        for found in statuses
        for request in found["requests"]
    ]
    return format_table([("SANDBOX", "RULE", "HELD", "THE CODE SAYS"), *rows]) if rows else "No requests are waiting."


def log(found: dict[str, Any]) -> str | Table:
    def row(entry: dict[str, Any]) -> tuple[str, ...]:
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
    return Table(heading, list(map(row, found["entries"]))) if found["entries"] else "No connections are on record."


def secrets(found: dict[str, Any]) -> str | Table:
    def row(secret: dict[str, Any]) -> tuple[str, ...]:
        also = [*secret["headers"], *(place for place in ("query", "body") if secret[place])]
        only = [*secret["methods"], *secret["paths"]]
        return secret["name"], ", ".join(secret["hosts"]), " ".join(only), " ".join(also), secret["source"]

    heading = "NAME", "HOSTS", "ONLY FOR", "ALSO IN", "SOURCE"
    rows = list(map(row, found["secrets"]))
    if not (found["keys"] or found["hidden"] or found["notes"]):
        return Table(heading, rows) if rows else "No secrets."
    parts = [format_table([heading, *rows])] if rows else []
    if found["keys"]:
        parts.append(format_table([("KEY", "FILE", "STATE", "HOSTS"), *map(_key, found["keys"])]))
    if found["hidden"]:
        parts.append(printable(f"Hidden: {', '.join(found['hidden'])}"))
    return "\n\n".join([*parts, *map(printable, found["notes"])])


def _key(key: dict[str, Any]) -> tuple[str, ...]:
    hosts = (f"{host} (not allowed)" if host in key["blocked"] else host for host in key["hosts"])
    return key["name"], key["file"], key["state"], ", ".join(hosts)


def grants(found: dict[str, Any]) -> str | Table:
    rows = [(grant["profile"], grant["rule"]) for grant in found["grants"]]
    return Table(("PROFILE", "RULE"), rows) if rows else printable(f"{found['folder']} has no grants.")


VIEWS: dict[str, View] = {
    "net-status": status,
    "net-log": log,
    "net-suggest": lambda found: str(found["toml"]),
    "net-request": lambda outcome: "\n".join(map(printable, outcome["notes"])),
    "net-grants": grants,
    **{f"net-{verb}": changed for verb in ("grant", "reject", "allow", "deny", "revoke", "lock", "link", "unlink")},
    **{f"secrets-{verb}": secrets for verb in ("list", "set", "unset", "bind", "reveal", "forget")},
}
