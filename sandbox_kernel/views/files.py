"""Replies of the operations for files."""

from __future__ import annotations

import stat
from typing import Any

from ..text import printable
from .shapes import Table, View, lines, moment

_LETTERS = {"file": "-", "folder": "d", "link": "l", "other": "?"}


def listing(found: dict[str, Any]) -> str | Table:
    def row(entry: dict[str, Any]) -> tuple[object, ...]:
        ending = "/" if entry["kind"] == "folder" else f" -> {entry['target']}" if entry["kind"] == "link" else ""
        return (
            _LETTERS[entry["kind"]] + stat.filemode(entry["mode"])[1:],
            f"{entry['size']:,}" if entry["kind"] == "file" else "",
            moment(entry["modified"]),
            entry["path"] + ending + " (unreadable)" * entry["unreadable"],
        )

    rows = [
        *map(row, found["entries"]),
        *[("", "", "", "… and more: raise the limit, or list less")] * found["truncated"],
    ]
    return Table(("MODE", "BYTES", "MODIFIED", "PATH"), rows) if rows else "It is empty."


def content(found: dict[str, Any]) -> str:
    more = f"\n[more follows, from offset {found['next_offset']}]" * (found["next_offset"] is not None)
    return lines(found["content"].removesuffix("\n")) + more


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
        updated = moment(sync["updated"], "%H:%M:%S")
        return sync["source"], sync["target"], sync["by"], sync["files"], updated, " ".join(sync["problems"])

    heading = "SOURCE", "TARGET", "BY", "FILES", "UPDATED", "PROBLEMS"
    return Table(heading, list(map(row, found["syncs"]))) if found["syncs"] else "None."


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


VIEWS: dict[str, View] = {
    "ls": listing,
    "read": content,
    "write": written,
    **dict.fromkeys(("mkdir", "mv", "rm"), lambda done: ""),
    **dict.fromkeys(("upload", "download"), transfer),
    "sync-start": started,
    "sync-stop": stopped,
    "sync-list": syncs,
}
