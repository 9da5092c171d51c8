"""Replies as plain text, for the magics and the command line. It is delivered to the guest with the agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .text import printable

_MODES = {
    "ro": ", read-only",
    "copy": ", as a copy that ends with the sandbox",
    "review": ", as a copy whose changes wait for review",
    "none": ", the sandbox's own",
}


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe(status: dict[str, Any]) -> str:
    """One sandbox's status."""

    def setting(key: str, value: str) -> str:
        return f"{value}  (set in {status['origins'][key]})" if key in status["origins"] else value

    rows = [
        ("sandbox", f"{status['name']} ({status['state']})"),
        ("profile", status["profile"]),
        ("engine", setting("engine", f"{status['engine']}: {status['isolation']}")),
        ("image", setting("image", f"{status['image']}, Python {status['python']}")),
        ("workspace", setting("workspace", status["workspace"] + _MODES.get(status["workspace_mode"], ""))),
        *(("mount", f"{mount['source']} at {mount['target']} ({mount['mode']})") for mount in status["mounts"]),
        *(("read-only", path) for path in status["protected"]),
        ("outputs", setting("outputs", status["outputs"])),
        ("allow_net", setting("allow_net", ", ".join(status["allow_net"]) or "nothing")),
    ]
    if status["locked"]:
        rows[-1] = "network", "locked"
    rows += [(key, ", ".join(status[key])) for key in ("revoked", "secrets") if status[key]]
    if status["deny_net"]:
        rows.append(("deny_net", setting("deny_net", ", ".join(status["deny_net"]))))
    for name, limit in status["limits"].items():
        how = "enforced" if limit["enforced"] else "best effort"
        rows.append((name, setting(name, f"{limit['text']}, {how}")))
    rows += [("note", note) for note in status["notes"]]
    return table(rows)


def changes(listed: Sequence[dict[str, Any]]) -> str:
    def remark(change: dict[str, Any]) -> str:
        return f"({change['held']})" if change["held"] else "(conflict: changed outside too)" * change["conflict"]

    return table([(change["kind"], change["path"], remark(change)) for change in listed])


def diff(found: dict[str, Any]) -> str:
    if not found["changes"]:
        return f"No changes to {printable(found['folder'])} wait for review."
    words = ["jupyter", "sandbox", "apply", "--as-shown", found["token"], "--", found["folder"], *found["paths"]]
    parts = changes(found["changes"]), found["patch"], f"To apply them, run in a terminal: {command(words)}"
    return "\n\n".join(filter(None, parts))


def settled(outcome: dict[str, Any], verb: str) -> str:
    done = {"apply": "applied", "discard": "discarded"}[verb]
    parts = [f"{done.capitalize()}:\n{changes(outcome['done'])}" if outcome["done"] else f"Nothing was {done}."]
    if outcome["left"]:
        parts.append(f"Not {done}:\n{changes(outcome['left'])}")
    if outcome["saved"]:
        parts.append(f"What this replaced is kept in {printable(outcome['saved'])}")
    return "\n\n".join(parts)


def command(words: Sequence[str]) -> str:
    import shlex

    return printable(shlex.join(words))
