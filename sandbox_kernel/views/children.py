"""Replies about children."""

from __future__ import annotations

from typing import Any

from ..text import format_size, printable
from .formatting import View, format_table
from .sandboxes import time_left


def spawned(status: dict[str, Any]) -> str:
    limits = status["limits"]
    size = f"memory {limits['memory']['text']}, cpus {limits['cpus']['text']}"
    first = f"Spawned {status['name']} ({size}). It ends in {time_left(status)}, or with {status['parent']}."
    return "\n".join(map(printable, [first, *status["notes"]]))


def children(found: dict[str, Any]) -> str:
    def row(child: dict[str, Any]) -> tuple[str, ...]:
        sizes = (child["limits"].get(key, {}).get("text", "") for key in ("memory", "cpus"))
        return child["name"], child["state"], child["image"], *sizes, time_left(child), child["host"], child["title"]

    heading = "NAME", "STATE", "IMAGE", "MEMORY", "CPUS", "ENDS IN", "HOST", "TITLE"
    listed = format_table([heading, *map(row, found["children"])]) if found["children"] else "No children."
    return f"{listed}\n{_room(found['room'])}"


def _room(room: dict[str, Any] | None) -> str:
    if room is None:
        return "The profile has no spawn policy."
    if not room["depth"]:
        return "The spawn policy allows no further generation."
    counts = f"{room['at_once']} more at once and {room['in_all']} in all"
    return f"The family has room for {counts}: memory {format_size(room['memory'])}, cpus {room['cpus']:g}."


VIEWS: dict[str, View] = {"spawn": spawned, "children": children}
