"""Views of the replies about child sandboxes."""

from __future__ import annotations

from ..text import format_size
from .formatting import Reply, View, format_table, join_lines
from .lifecycle import time_left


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


VIEWS: dict[str, View] = {"spawn": spawned, "children": children}
