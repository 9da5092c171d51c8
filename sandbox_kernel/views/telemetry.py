"""Replies of the operations for seeing into sandboxes."""

from __future__ import annotations

from typing import Any

from ..text import format_size, printable
from .formatting import Table, View, format_time


def stats(found: dict[str, Any]) -> Table:
    def row(name: str, used: object, limit: object) -> tuple[object, ...]:
        return name, used, limit, "best effort" if name in found["best_effort"] else ""

    traffic = f"{format_size(found['sent'])} sent, {format_size(found['received'])} received"
    return Table(
        ("", "USED", "LIMIT", ""),
        [
            row("cpu", f"{found['cpu_percent']:g}% now, {_span(found['cpu_seconds'])} in all", f"{found['cpus']:.0%}"),
            row("memory", format_size(found["memory"]), format_size(found["memory_limit"])),
            *([row("spare kernel", format_size(found["spare_memory"]), "")] if found["spare_memory"] else []),
            row("processes", found["processes"], found["process_limit"]),
            row("disk", format_size(found["disk"]), format_size(found["disk_limit"])),
            row("egress", f"{traffic}, {found['connections']} open", ""),
            row("uptime", _span(found["uptime"]) if found["state"] == "running" else found["state"], ""),
        ],
    )


def health(found: dict[str, Any]) -> str:
    verdict = "Not healthy." if not found["ok"] else "Running, with warnings." if found["warnings"] else "Healthy."
    return "\n".join([verdict, *(printable(f"- {each['message']} {each['hint']}") for each in found["warnings"])])


def info(found: dict[str, Any]) -> Table:
    limits, pool = found["limits"], found["pool"]
    engines = (f"{engine['name']} ({'found' if engine['found'] else 'not found'})" for engine in found["engines"])
    return Table(
        ("sandbox-kernel", found["version"]),
        [
            ("engines", ", ".join(engines)),
            ("regions", ", ".join(found["regions"]) or "none"),
            ("memory", format_size(int(limits["memory"]))),
            *((name, f"{limits[name]:.10g}") for name in ("cpus", "processes")),
            ("disk", format_size(int(limits["disk"])) if limits["disk"] else "half of what is free"),
            ("lifetime", f"up to {_span(limits['lifetime'])}"),
            ("sandboxes", f"up to {limits['sandboxes']:g}"),
            ("pool", f"{pool['warm']} warm, {pool['kernels']} spare kernels, {format_size(pool['memory'])}"),
            ("starts", f"{pool['hits']} warm, {pool['misses']} cold"),
        ],
    )


def usage(found: dict[str, Any]) -> Table:
    """A quota is shown under the column that it limits."""

    def amounts(used: dict[str, Any]) -> list[str]:
        values = used["cpu_seconds"], used["memory_hours"], used["sent"] + used["received"], used["storage"]
        return [show(value) for show, value in zip(columns.values(), values)]

    columns: dict[str, Any] = {"cpu": _span, "memory_hours": "{:.4f}".format, "egress": _size, "storage": _size}
    rows = [
        [box["name"], f"ended {_to_the_second(box['ended'])}" if box["ended"] else "live", *amounts(box)]
        for box in found["sandboxes"]
    ]
    rows.append(["(total)", "", *amounts(found["total"])])
    for quota in found["quotas"]:
        show = columns[quota["name"]]
        left = f"{show(quota['left'])} left of {show(quota['limit'])}"
        until = f"until {_to_the_second(quota['renews'])}" if quota["renews"] else ""
        rows.append(["(quota)", until, *(left if name == quota["name"] else "" for name in columns)])
    return Table(("SANDBOX", "STATE", "CPU", "GiB HOURS", "EGRESS", "STORAGE"), rows)


def events(found: dict[str, Any]) -> str | Table:
    if not found["events"]:
        return "No more events."
    return Table(("TIME", "SANDBOX", "KIND", "BY", "DETAILS"), list(map(_cells, found["events"])))


def event_line(event: dict[str, Any]) -> str:
    """One that is being followed."""
    return printable("  ".join(_cells(event)))


def _cells(event: dict[str, Any]) -> tuple[str, ...]:
    import json

    details = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in event["details"].items())
    return _to_the_second(event["time"]), event["name"] or "-", event["kind"], event["by"] or "-", " ".join(details)


def _size(count: float) -> str:
    return format_size(int(count))


def _span(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{int(seconds % 60):02}s" if minutes else f"{seconds:.1f}s"


def _to_the_second(seconds: float) -> str:
    return format_time(seconds, "%Y-%m-%d %H:%M:%S")


VIEWS: dict[str, View] = {"stats": stats, "health": health, "info": info, "usage": usage, "events": events}
