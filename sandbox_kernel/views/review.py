"""Replies about changes in review."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..text import printable
from .shapes import View, command, table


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


VIEWS: dict[str, View] = {
    "diff": diff,
    "apply": lambda outcome: settled(outcome, "apply"),
    "discard": lambda outcome: settled(outcome, "discard"),
}
