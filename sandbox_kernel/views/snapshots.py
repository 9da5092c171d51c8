"""Views of the replies about snapshots and volumes."""

from __future__ import annotations

from ..text import format_size, printable
from .formatting import Reply, Table, View, format_time, join_lines


def saved(snapshot: Reply) -> str:
    lines = [f"Saved {snapshot['name']}: {_contents(snapshot)}, {format_size(snapshot['size'])}."]
    lines += [f"Not saved: {name} ({why})" for name, why in snapshot["unsaved"].items()]
    return join_lines(*lines)


def restored(reply: Reply) -> str:
    if reply["preview"]:
        return _previewed(reply)
    name = reply["snapshot"]["name"]
    lines = [f"Restoring {name} when this cell ends." if reply["pending"] else f"Restored {name}."]
    if reply["saved"]:
        lines.append(f"What that replaced in the workspace is kept in {reply['saved']}.")
    lines += [f"Left as it is: {path}" for path in reply["left"]]
    return join_lines(*lines)


def _previewed(reply: Reply) -> str:
    preview = reply["preview"]
    effects = [effect for effect, count in preview["counts"].items() if count]
    files = "these files" if effects else "no file"
    lines = [f"Restoring {reply['snapshot']['name']} would change {files} in {preview['folder']}."]
    for effect in effects:
        lines += [f"{effect:<13}{path}" for path in preview[effect]]
        if more := preview["counts"][effect] - len(preview[effect]):
            lines.append(f"{effect:<13}and {more:,} more")
    lines += [f"Left as it is: {path}" for path in reply["left"]]
    lines.append(f"To do just that, use `--as-shown {preview['token']}` in place of `--dry-run`.")
    return join_lines(*lines)


def undone(reply: Reply) -> str:
    cell = "that cell" if reply["cell"] is None else f"cell {reply['cell']}"
    if reply["pending"]:
        return f"Going back to before {cell} when this one ends. Background processes will end, and /tmp will be empty."
    return f"Went back to before {cell}. Background processes have ended, and /tmp is empty."


def snapshots(reply: Reply) -> str | Table:
    rows = [
        (
            snapshot["name"],
            snapshot["id"],
            format_time(snapshot["created"]),
            format_size(snapshot["size"]),
            _contents(snapshot),
            snapshot["image"],
            snapshot["folder"],
            ", ".join(snapshot["used_by"]),
        )
        for snapshot in reply["snapshots"]
    ]
    heading = "NAME", "ID", "SAVED", "SIZE", "HOLDS", "IMAGE", "WORKSPACE", "USED BY"
    return Table(heading, rows) if rows else "No snapshots."


def volumes(reply: Reply) -> str | Table:
    rows = [
        (
            volume["name"],
            format_size(volume["used"]),
            volume["capacity"] and format_size(volume["capacity"]),
            ", ".join(volume["writers"]),
            ", ".join(volume["readers"]),
            volume["kept_for"],
        )
        for volume in reply["volumes"]
    ]
    return Table(("NAME", "USED", "CAPACITY", "WRITERS", "READERS", "KEPT FOR"), rows) if rows else "No volumes."


def _contents(snapshot: Reply) -> str:
    parts = ["packages"]
    if snapshot["workspace"]:
        parts.append("workspace")
    if snapshot["variables"] is not None:
        count = len(snapshot["variables"])
        parts.append("1 variable" if count == 1 else f"{count} variables")
    return " + ".join(parts)


def _cloned(status: Reply) -> str:
    return join_lines(f"Created {status['name']}, in {status['workspace']}", *status["notes"])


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
