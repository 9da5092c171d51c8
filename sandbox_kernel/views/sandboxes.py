"""Replies about sandboxes and their mounts."""

from __future__ import annotations

import time
from typing import Any

from ..text import printable
from .formatting import Table, View, format_table

_MODES = {
    "ro": ", read-only",
    "copy": ", as a copy that ends with the sandbox",
    "review": ", as a copy whose changes wait for review",
    "none": ", the sandbox's own",
}


def describe(status: dict[str, Any]) -> str:
    """One sandbox's status."""

    def setting(key: str, value: str) -> str:
        return f"{value}  (set in {status['origins'][key]})" if key in status["origins"] else value

    rows = [
        ("sandbox", f"{status['name']} ({status['state']})"),
        *((key, status[key]) for key in ("title", "agent", "region") if status[key]),
        *([("parent", status["parent"])] if status["parent"] else []),
        *(("shared with", agent) for agent in status["shared_with"]),
        *([("stopped", status["message"])] if status["message"] else []),
        *([("ends in", time_left(status))] if status["expires"] else []),
        ("profile", status["profile"]),
        ("engine", setting("engine", f"{status['engine']}: {status['isolation']}")),
        ("image", setting("image", f"{status['image']}, Python {status['python']}")),
        ("workspace", setting("workspace", status["workspace"] + _MODES.get(status["workspace_mode"], ""))),
        *(("mount", f"{mount['source']} at {mount['target']} ({mount['mode']})") for mount in status["mounts"]),
        *(("volume", f"{each['source']} at {each['target']} ({each['mode']})") for each in status["volumes"]),
        *([("snapshot", status["snapshot"])] if status["snapshot"] else []),
        *([("undo", "to before " + ", ".join(map(str, status["checkpoints"])))] if status["checkpoints"] else []),
        *(("read-only", path) for path in status["protected"]),
        *(("masked", path) for path in status["masked"]),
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
    return format_table(rows)


def listing(found: dict[str, Any]) -> str | Table:
    has_children = any(s["parent"] for s in found["sandboxes"])
    rows = [
        (
            s["name"],
            *[s["parent"] or "-"] * has_children,
            *(s[key] for key in ("state", "profile", "engine", "image")),
            f"{s['idle']:.0f}s",
            time_left(s),
            s["workspace"],
            s["title"],
        )
        for s in found["sandboxes"]
    ]
    heading = (
        "NAME",
        *["PARENT"] * has_children,
        "STATE",
        "PROFILE",
        "ENGINE",
        "IMAGE",
        "IDLE",
        "ENDS IN",
        "WORKSPACE",
        "TITLE",
    )
    return Table(heading, rows) if rows else "No sandboxes."


def mounts(found: dict[str, Any]) -> str | Table:
    rows = [(mount["source"], mount["target"], mount["mode"]) for mount in found["mounts"]]
    return Table(("SOURCE", "TARGET", "MODE"), rows) if rows else printable(f"{found['folder']} has no mounts.")


def time_left(status: dict[str, Any]) -> str:
    if not status["expires"]:
        return "-"
    hours, seconds = divmod(max(0, round(status["expires"] - time.time())), 3600)
    left = f"{hours}h{seconds // 60}m" if hours else f"{seconds // 60}m{seconds % 60}s"
    return f"{left} if unused" if status["idle_timeout"] else left


def _sharing(status: dict[str, Any]) -> str:
    agents = ["every agent of yours" if agent == "*" else agent for agent in status["shared_with"]]
    return f"{status['name']} is shared with {', '.join(agents) or 'no agent'}."


VIEWS: dict[str, View] = {
    "create": lambda status: printable(f"Created {status['name']} on {status['engine']}, in {status['workspace']}"),
    "list": listing,
    "status": describe,
    "extend": lambda status: f"{status['name']} ends in {time_left(status)}.",
    "reset": lambda status: f"Reset {status['name']}: what ran there has ended, and what was installed has gone.",
    "destroy": lambda farewell: "\n".join([*map(printable, farewell["notes"]), "Destroyed."]),
    "share": _sharing,
    "unshare": _sharing,
    "mount": mounts,
}
