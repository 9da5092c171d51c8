"""Views of the replies about files, transfers, mirrors and changes in review."""

from __future__ import annotations

import stat
from collections.abc import Sequence

from ..text import printable
from .formatting import Reply, Table, View, format_table, format_time, join_lines, printable_lines, shell_command

_KIND_LETTERS = {"file": "-", "folder": "d", "link": "l", "other": "?"}


def listing(reply: Reply) -> str | Table:
    rows = list(map(_entry_row, reply["entries"]))
    if reply["truncated"]:
        rows.append(("", "", "", "… and more: raise the limit, or list less"))
    return Table(("MODE", "BYTES", "MODIFIED", "PATH"), rows) if rows else "It is empty."


def _entry_row(entry: Reply) -> tuple[str, ...]:
    name = entry["path"]
    if entry["kind"] == "folder":
        name += "/"
    elif entry["kind"] == "link":
        name += f" -> {entry['target']}"
    if entry["unreadable"]:
        name += " (unreadable)"
    mode = _KIND_LETTERS[entry["kind"]] + stat.filemode(entry["mode"])[1:]
    size = f"{entry['size']:,}" if entry["kind"] == "file" else ""
    return mode, size, format_time(entry["modified"]), name


def content(reply: Reply) -> str:
    text = printable_lines(reply["content"].removesuffix("\n"))
    if reply["next_offset"] is not None:
        text += f"\n[more follows, from offset {reply['next_offset']}]"
    return text


def written(reply: Reply) -> str:
    return join_lines(*(f"Wrote {_count(file['size'], 'byte')} to {file['path']}" for file in reply["files"]))


def transfer(reply: Reply) -> str:
    lines = [f"Copied {_count(reply['files'], 'file')} ({_count(reply['size'], 'byte')}) to {reply['target']}"]
    lines += [f"Left out {item['path']}: {item['why']}" for item in reply["skipped"]]
    if unnamed := reply["skipped_count"] - len(reply["skipped"]):
        lines.append(f"Left out {unnamed:,} more")
    if reply["saved"]:
        lines.append(f"What was replaced is kept in {reply['saved']}")
    return join_lines(*lines)


def mirror_started(mirror: Reply) -> str:
    summary = f"{mirror['target']} now follows {mirror['source']} ({_count(mirror['files'], 'file')})"
    return join_lines(summary, *mirror["problems"])


def mirrors_stopped(reply: Reply) -> str:
    lines = [f"{mirror['target']} no longer follows {mirror['source']}" for mirror in reply["syncs"]]
    return join_lines(*lines) or "None were running."


def mirrors(reply: Reply) -> str | Table:
    def row(mirror: Reply) -> tuple[object, ...]:
        updated = format_time(mirror["updated"], "%H:%M:%S")
        return mirror["source"], mirror["target"], mirror["by"], mirror["files"], updated, " ".join(mirror["problems"])

    heading = "SOURCE", "TARGET", "BY", "FILES", "UPDATED", "PROBLEMS"
    return Table(heading, map(row, reply["syncs"])) if reply["syncs"] else "No folders are being synced."


def diff(reply: Reply) -> str:
    if not reply["changes"]:
        return f"No changes to {printable(reply['folder'])} wait for review."
    words = ["jupyter", "sandbox", "apply", "--as-shown", reply["token"], "--", reply["folder"], *reply["paths"]]
    parts = _changes(reply["changes"]), reply["patch"], f"To apply them, run in a terminal: {shell_command(words)}"
    return "\n\n".join(filter(None, parts))


def review_result(reply: Reply, action: str) -> str:
    """Show which changes were "applied" or "discarded", and which were not."""
    parts = [f"{action.capitalize()}:\n{_changes(reply['done'])}" if reply["done"] else f"Nothing was {action}."]
    if reply["left"]:
        parts.append(f"Not {action}:\n{_changes(reply['left'])}")
    if reply["saved"]:
        parts.append(f"What this replaced is kept in {printable(reply['saved'])}")
    return "\n\n".join(parts)


def _changes(changes: Sequence[Reply]) -> str:
    def remark(change: Reply) -> str:
        if change["held"]:
            return f"({change['held']})"
        return "(conflict: changed outside too)" if change["conflict"] else ""

    return format_table([(change["kind"], change["path"], remark(change)) for change in changes])


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


VIEWS: dict[str, View] = {
    "ls": listing,
    "read": content,
    "write": written,
    **dict.fromkeys(("mkdir", "mv", "rm"), lambda reply: ""),
    **dict.fromkeys(("upload", "download"), transfer),
    "sync-start": mirror_started,
    "sync-stop": mirrors_stopped,
    "sync-list": mirrors,
    "diff": diff,
    "apply": lambda reply: review_result(reply, "applied"),
    "discard": lambda reply: review_result(reply, "discarded"),
}
