"""Replies of the operations for files."""

from __future__ import annotations

import stat
from collections.abc import Sequence
from typing import Any

from ..text import printable
from .formatting import Table, View, format_table, format_time, printable_lines, shell_command


def changes(listed: Sequence[dict[str, Any]]) -> str:
    def remark(change: dict[str, Any]) -> str:
        return f"({change['held']})" if change["held"] else "(conflict: changed outside too)" * change["conflict"]

    return format_table([(change["kind"], change["path"], remark(change)) for change in listed])


def diff(found: dict[str, Any]) -> str:
    if not found["changes"]:
        return f"No changes to {printable(found['folder'])} wait for review."
    words = ["jupyter", "sandbox", "apply", "--as-shown", found["token"], "--", found["folder"], *found["paths"]]
    parts = changes(found["changes"]), found["patch"], f"To apply them, run in a terminal: {shell_command(words)}"
    return "\n\n".join(filter(None, parts))


def settled(outcome: dict[str, Any], verb: str) -> str:
    done = {"apply": "applied", "discard": "discarded"}[verb]
    parts = [f"{done.capitalize()}:\n{changes(outcome['done'])}" if outcome["done"] else f"Nothing was {done}."]
    if outcome["left"]:
        parts.append(f"Not {done}:\n{changes(outcome['left'])}")
    if outcome["saved"]:
        parts.append(f"What this replaced is kept in {printable(outcome['saved'])}")
    return "\n\n".join(parts)


_LETTERS = {"file": "-", "folder": "d", "link": "l", "other": "?"}


def listing(found: dict[str, Any]) -> str | Table:
    def row(entry: dict[str, Any]) -> tuple[object, ...]:
        ending = "/" if entry["kind"] == "folder" else f" -> {entry['target']}" if entry["kind"] == "link" else ""
        return (
            _LETTERS[entry["kind"]] + stat.filemode(entry["mode"])[1:],
            f"{entry['size']:,}" if entry["kind"] == "file" else "",
            format_time(entry["modified"]),
            entry["path"] + ending + " (unreadable)" * entry["unreadable"],
        )

    rows = [
        *map(row, found["entries"]),
        *[("", "", "", "… and more: raise the limit, or list less")] * found["truncated"],
    ]
    return Table(("MODE", "BYTES", "MODIFIED", "PATH"), rows) if rows else "It is empty."


def content(found: dict[str, Any]) -> str:
    more = f"\n[more follows, from offset {found['next_offset']}]" * (found["next_offset"] is not None)
    return printable_lines(found["content"].removesuffix("\n")) + more


def written(found: dict[str, Any]) -> str:
    return "\n".join(printable(f"Wrote {_count(file['size'], 'byte')} to {file['path']}") for file in found["files"])


def transfer(found: dict[str, Any]) -> str:
    said = [f"Copied {_count(found['files'], 'file')} ({_count(found['size'], 'byte')}) to {found['target']}"]
    said += [f"Left out {item['path']}: {item['why']}" for item in found["skipped"]]
    if unnamed := found["skipped_count"] - len(found["skipped"]):
        said.append(f"Left out {unnamed:,} more")
    if found["saved"]:
        said.append(f"What was replaced is kept in {found['saved']}")
    return "\n".join(map(printable, said))


def started(sync: dict[str, Any]) -> str:
    said = f"{sync['target']} now follows {sync['source']} ({_count(sync['files'], 'file')})"
    return "\n".join(map(printable, (said, *sync["problems"])))


def stopped(found: dict[str, Any]) -> str:
    said = (printable(f"{sync['target']} no longer follows {sync['source']}") for sync in found["syncs"])
    return "\n".join(said) or "None were running."


def syncs(found: dict[str, Any]) -> str | Table:
    def row(sync: dict[str, Any]) -> tuple[object, ...]:
        updated = format_time(sync["updated"], "%H:%M:%S")
        return sync["source"], sync["target"], sync["by"], sync["files"], updated, " ".join(sync["problems"])

    heading = "SOURCE", "TARGET", "BY", "FILES", "UPDATED", "PROBLEMS"
    return Table(heading, list(map(row, found["syncs"]))) if found["syncs"] else "None."


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


VIEWS: dict[str, View] = {
    "diff": diff,
    "apply": lambda outcome: settled(outcome, "apply"),
    "discard": lambda outcome: settled(outcome, "discard"),
    "ls": listing,
    "read": content,
    "write": written,
    **dict.fromkeys(("mkdir", "mv", "rm"), lambda done: ""),
    **dict.fromkeys(("upload", "download"), transfer),
    "sync-start": started,
    "sync-stop": stopped,
    "sync-list": syncs,
}
