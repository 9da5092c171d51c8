"""Replies about snapshots and volumes."""

from __future__ import annotations

from typing import Any

from ..text import format_size, printable
from .formatting import Table, View, format_time


def saved(snapshot: dict[str, Any]) -> str:
    lines = [f"Saved {snapshot['name']}: {_contents(snapshot)}, {format_size(snapshot['size'])}."]
    lines += [f"Not saved: {name} ({why})" for name, why in snapshot["unsaved"].items()]
    return "\n".join(map(printable, lines))


def restored(reply: dict[str, Any]) -> str:
    if reply["preview"]:
        return _previewed(reply)
    name = reply["snapshot"]["name"]
    lines = [f"Restoring {name} when this cell ends." if reply["pending"] else f"Restored {name}."]
    lines += [f"What that replaced in the workspace is kept in {reply['saved']}."] if reply["saved"] else []
    lines += [f"Left as it is: {path}" for path in reply["left"]]
    return "\n".join(map(printable, lines))


def _previewed(reply: dict[str, Any]) -> str:
    preview = reply["preview"]
    effects = [effect for effect, count in preview["counts"].items() if count]
    outcome = "these files" if effects else "no file"
    lines = [f"Restoring {reply['snapshot']['name']} would change {outcome} in {preview['folder']}."]
    for effect in effects:
        lines += [f"{effect:<13}{path}" for path in preview[effect]]
        if more := preview["counts"][effect] - len(preview[effect]):
            lines.append(f"{effect:<13}and {more:,} more")
    lines += [f"Left as it is: {path}" for path in reply["left"]]
    lines.append(f"To do just that, use `--as-shown {preview['token']}` in place of `--dry-run`.")
    return "\n".join(map(printable, lines))


def undone(reply: dict[str, Any]) -> str:
    cell = "that cell" if reply["cell"] is None else f"cell {reply['cell']}"
    return f"Going back to before {cell} when this one ends." if reply["pending"] else f"Went back to before {cell}."


def snapshots(found: dict[str, Any]) -> str | Table:
    rows = [
        (
            *(each["name"], each["id"], format_time(each["created"]), format_size(each["size"]), _contents(each)),
            *(each["image"], each["folder"], ", ".join(each["used_by"])),
        )
        for each in found["snapshots"]
    ]
    heading = "NAME", "ID", "SAVED", "SIZE", "HOLDS", "IMAGE", "WORKSPACE", "USED BY"
    return Table(heading, rows) if rows else "No snapshots."


def volumes(found: dict[str, Any]) -> str | Table:
    rows = [
        (
            *(each["name"], format_size(each["used"]), each["capacity"] and format_size(each["capacity"])),
            *(", ".join(each["writers"]), ", ".join(each["readers"]), each["kept_for"]),
        )
        for each in found["volumes"]
    ]
    return Table(("NAME", "USED", "CAPACITY", "WRITERS", "READERS", "KEPT FOR"), rows) if rows else "No volumes."


def _contents(snapshot: dict[str, Any]) -> str:
    count = None if snapshot["variables"] is None else len(snapshot["variables"])
    parts = ["packages", *["workspace"] * snapshot["workspace"]]
    return " + ".join(parts + ([] if count is None else [f"{count} variable" + "s" * (count != 1)]))


def _cloned(status: dict[str, Any]) -> str:
    return "\n".join(map(printable, (f"Created {status['name']}, in {status['workspace']}", *status["notes"])))


VIEWS: dict[str, View] = {
    "snapshot-save": saved,
    "snapshot-restore": restored,
    "snapshot-list": snapshots,
    "snapshot-delete": lambda snapshot: printable(f"Deleted {snapshot['name']}."),
    "snapshot-export": lambda file: printable(f"Wrote {file['path']} ({format_size(file['size'])})."),
    "snapshot-import": lambda snapshot: printable(f"Imported {snapshot['name']}: {_contents(snapshot)}."),
    "undo": undone,
    "clone": _cloned,
    "volume-create": lambda volume: f"Created {volume['name']}, with room for {format_size(volume['capacity'])}.",
    "volume-list": volumes,
    "volume-delete": lambda volume: f"Deleted {volume['name']}.",
    "prune": lambda done: (
        f"Freed {format_size(done['freed'])}. Snapshots and volumes take {format_size(done['held'])}."
        + "".join(f"\nRemoved the image {printable(name)}." for name in done["images"])
    ),
}
