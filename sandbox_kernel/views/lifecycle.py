"""Views of the replies about sandboxes, their children and their mounts."""

from __future__ import annotations

import time

from ..text import format_size, printable
from .formatting import Reply, Table, View, format_table, join_lines

_MODES = {
    "ro": ", read-only",
    "copy": ", as a copy that ends with the sandbox",
    "review": ", as a copy whose changes wait for review",
    "none": ", the sandbox's own",
}


def describe(status: Reply) -> str:
    """Show one sandbox's status, with the file that each setting came from."""
    rows: list[tuple[str, str]] = []

    def add(label: str, value: str | None) -> None:
        if value:
            rows.append((label, value))

    def add_setting(key: str, value: str) -> None:
        rows.append((key, f"{value}  (set in {status['origins'][key]})" if key in status["origins"] else value))

    add("sandbox", f"{status['name']} ({status['state']})")
    for key in ("title", "agent", "region", "parent"):
        add(key, status[key])
    rows += [("shared with", agent) for agent in status["shared_with"]]
    add("stopped", status["message"])
    if status["expires"]:
        add("ends in", time_left(status))
    rows.append(("profile", status["profile"]))
    add_setting("engine", f"{status['engine']}: {status['isolation']}")
    add_setting("image", f"{status['image']}, Python {status['python']}")
    add_setting("workspace", status["workspace"] + _MODES.get(status["workspace_mode"], ""))
    for label, key in (("mount", "mounts"), ("volume", "volumes")):
        rows += [(label, f"{mount['source']} at {mount['target']} ({mount['mode']})") for mount in status[key]]
    add("snapshot", status["snapshot"])
    if status["checkpoints"]:
        add("undo", "to before " + ", ".join(map(str, status["checkpoints"])))
    rows += [("read-only", path) for path in status["protected"]]
    rows += [("masked", path) for path in status["masked"]]
    add_setting("outputs", status["outputs"])
    if status["locked"]:
        add("network", "locked")
    else:
        from_settings = [rule for rule in status["allow_net"] if rule not in status["granted"]]
        add_setting("allow_net", ", ".join(from_settings) or "nothing")
        add("also allowed", ", ".join(status["granted"]))
    for key in ("revoked", "secrets"):
        add(key, ", ".join(status[key]))
    if status["deny_net"]:
        add_setting("deny_net", ", ".join(status["deny_net"]))
    for name, limit in status["limits"].items():
        add_setting(name, f"{limit['text']}, {'enforced' if limit['enforced'] else 'best effort'}")
    rows += [("note", note) for note in status["notes"]]
    return format_table(rows)


def listing(reply: Reply) -> str | Table:
    has_children = any(status["parent"] for status in reply["sandboxes"])
    heading = ["NAME", "STATE", "PROFILE", "ENGINE", "IMAGE", "IDLE", "ENDS IN", "WORKSPACE", "TITLE"]
    if has_children:
        heading.insert(1, "PARENT")
    rows = []
    for status in reply["sandboxes"]:
        row = [status[key] for key in ("name", "state", "profile", "engine", "image")]
        row += [f"{status['idle']:.0f}s", time_left(status), status["workspace"], status["title"]]
        if has_children:
            row.insert(1, status["parent"] or "-")
        rows.append(row)
    return Table(heading, rows) if rows else "No sandboxes."


def mounts(reply: Reply) -> str | Table:
    rows = [(mount["source"], mount["target"], mount["mode"]) for mount in reply["mounts"]]
    return Table(("SOURCE", "TARGET", "MODE"), rows) if rows else printable(f"{reply['folder']} has no mounts.")


def time_left(status: Reply) -> str:
    if not status["expires"]:
        return "-"
    hours, seconds = divmod(max(0, round(status["expires"] - time.time())), 3600)
    left = f"{hours}h{seconds // 60}m" if hours else f"{seconds // 60}m{seconds % 60}s"
    return f"{left} if unused" if status["idle_timeout"] else left


def _sharing(status: Reply) -> str:
    agents = ["every agent of yours" if agent == "*" else agent for agent in status["shared_with"]]
    return f"{status['name']} is shared with {', '.join(agents) or 'no agent'}."


def spawned(status: Reply) -> str:
    limits = status["limits"]
    size = f"memory {limits['memory']['text']}, cpus {limits['cpus']['text']}"
    summary = f"Spawned {status['name']} ({size}). It ends in {time_left(status)}, or with {status['parent']}."
    return join_lines(summary, *status["notes"])


def children(reply: Reply) -> str:
    def row(child: Reply) -> tuple[str, ...]:
        sizes = (child["limits"].get(key, {}).get("text", "") for key in ("memory", "cpus"))
        return child["name"], child["state"], child["image"], *sizes, time_left(child), child["host"], child["title"]

    heading = "NAME", "STATE", "IMAGE", "MEMORY", "CPUS", "ENDS IN", "HOST", "TITLE"
    listing = format_table([heading, *map(row, reply["children"])]) if reply["children"] else "No children."
    return f"{listing}\n{_remaining_budget(reply['room'])}"


def _remaining_budget(budget: Reply | None) -> str:
    if budget is None:
        return "The profile has no spawn policy."
    if not budget["depth"]:
        return "The spawn policy allows no further generation."
    counts = f"{budget['at_once']} more at once and {budget['in_all']} in all"
    return f"The family has room for {counts}: memory {format_size(budget['memory'])}, cpus {budget['cpus']:g}."


def _reset(status: Reply) -> str:
    if status["pending"]:
        return (
            "Resetting when this cell ends. Processes will stop, and the home folder and packages will start afresh, "
            "without what the rest of this cell adds to them."
        )
    return f"Reset {status['name']}: its processes were stopped, and its home folder and packages start afresh."


VIEWS: dict[str, View] = {
    "create": lambda status: printable(f"Created {status['name']} on {status['engine']}, in {status['workspace']}"),
    "list": listing,
    "status": describe,
    "extend": lambda status: f"{status['name']} ends in {time_left(status)}.",
    "reset": _reset,
    "destroy": lambda reply: join_lines(*reply["notes"], "Destroyed."),
    "share": _sharing,
    "unshare": _sharing,
    "mount": mounts,
    "spawn": spawned,
    "children": children,
}
