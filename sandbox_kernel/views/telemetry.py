"""Views of the replies about usage, health and events."""

from __future__ import annotations

import json
from collections.abc import Callable

from ..text import format_size, printable
from .formatting import Reply, Table, View, format_time, join_lines


def stats(reply: Reply) -> Table:
    rows = []

    def add(name: str, used: object, limit: object = "") -> None:
        rows.append((name, used, limit, "best effort" if name in reply["best_effort"] else ""))

    add("cpu", f"{reply['cpu_percent']:g}% now, {_duration(reply['cpu_seconds'])} in all", f"{reply['cpus']:.0%}")
    add("memory", format_size(reply["memory"]), format_size(reply["memory_limit"]))
    if reply["spare_memory"]:
        add("warm kernel", format_size(reply["spare_memory"]))
    add("processes", reply["processes"], reply["process_limit"])
    add("disk", format_size(reply["disk"]), format_size(reply["disk_limit"]))
    traffic = f"{format_size(reply['sent'])} sent, {format_size(reply['received'])} received"
    add("egress", f"{traffic}, {reply['connections']} open")
    add("uptime", _duration(reply["uptime"]) if reply["state"] == "running" else reply["state"])
    return Table(("", "USED", "LIMIT", ""), rows)


def health(reply: Reply) -> str:
    if not reply["ok"]:
        verdict = "Not healthy."
    elif reply["warnings"]:
        verdict = "Running, with warnings."
    else:
        verdict = "Healthy."
    return join_lines(verdict, *(f"- {warning['message']} {warning['hint']}" for warning in reply["warnings"]))


def info(reply: Reply) -> Table:
    limits = reply["limits"]
    pool = reply["pool"]
    engines = (f"{engine['name']} ({'found' if engine['found'] else 'not found'})" for engine in reply["engines"])
    return Table(
        ("sandbox-kernel", reply["version"]),
        [
            ("engines", ", ".join(engines)),
            ("regions", ", ".join(reply["regions"]) or "none"),
            ("memory", format_size(int(limits["memory"]))),
            *((name, f"{limits[name]:.10g}") for name in ("cpus", "processes")),
            ("disk", format_size(int(limits["disk"])) if limits["disk"] else "half of what is free"),
            ("lifetime", f"up to {_duration(limits['lifetime'])}"),
            ("sandboxes", f"up to {limits['sandboxes']:g}"),
            ("pool", f"{pool['warm']} warm boxes, {pool['kernels']} warm kernels, {format_size(pool['memory'])}"),
            ("starts", f"{pool['hits']} warm, {pool['misses']} cold"),
        ],
    )


def usage(reply: Reply) -> Table:
    """Show each sandbox's usage, the total, and each quota under the column that it limits."""

    def amounts(used: Reply) -> list[str]:
        values = (used["cpu_seconds"], used["memory_hours"], used["sent"] + used["received"], used["storage"])
        return [show(value) for show, value in zip(columns.values(), values)]

    columns: dict[str, Callable[[float], str]] = {
        "cpu": _duration,
        "memory_hours": "{:.4f}".format,
        "egress": _size,
        "storage": _size,
    }
    rows = [
        [sandbox["name"], f"ended {_timestamp(sandbox['ended'])}" if sandbox["ended"] else "live", *amounts(sandbox)]
        for sandbox in reply["sandboxes"]
    ]
    rows.append(["(total)", "", *amounts(reply["total"])])
    for quota in reply["quotas"]:
        show = columns[quota["name"]]
        left = f"{show(quota['left'])} left of {show(quota['limit'])}"
        until = f"until {_timestamp(quota['renews'])}" if quota["renews"] else ""
        rows.append(["(quota)", until, *(left if name == quota["name"] else "" for name in columns)])
    return Table(("SANDBOX", "STATE", "CPU", "GiB HOURS", "EGRESS", "STORAGE"), rows)


def events(reply: Reply) -> str | Table:
    if not reply["events"]:
        return "No more events."
    return Table(("TIME", "SANDBOX", "KIND", "BY", "DETAILS"), list(map(_event_row, reply["events"])))


def event_line(event: Reply) -> str:
    """Show one event on a line of its own, for a user who is following events."""
    return printable("  ".join(_event_row(event)))


def _event_row(event: Reply) -> tuple[str, ...]:
    details = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in event["details"].items())
    return _timestamp(event["time"]), event["name"] or "-", event["kind"], event["by"] or "-", " ".join(details)


def _size(count: float) -> str:
    return format_size(int(count))


def _duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds % 60):02}s" if minutes else f"{seconds:.1f}s"


def _timestamp(seconds: float) -> str:
    return format_time(seconds, "%Y-%m-%d %H:%M:%S")


VIEWS: dict[str, View] = {"stats": stats, "health": health, "info": info, "usage": usage, "events": events}
