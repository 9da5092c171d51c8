"""Replies as plain text, for the magics and the command line. It is delivered to the guest with the agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .text import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe(status: dict[str, Any]) -> str:
    """One sandbox's status."""

    def setting(key: str, value: str) -> str:
        return f"{value}  (set in {status['origins'][key]})" if key in status["origins"] else value

    rows = [
        ("sandbox", f"{status['name']} ({status['state']})"),
        ("profile", status["profile"]),
        ("engine", setting("engine", f"{status['engine']}: {status['isolation']}")),
        ("image", setting("image", f"{status['image']}, Python {status['python']}")),
        ("workspace", status["workspace"]),
        *(("read-only", path) for path in status["protected"]),
        ("outputs", setting("outputs", status["outputs"])),
        ("allow_net", setting("allow_net", ", ".join(status["allow_net"]) or "nothing")),
    ]
    if status["deny_net"]:
        rows.append(("deny_net", setting("deny_net", ", ".join(status["deny_net"]))))
    for name, limit in status["limits"].items():
        how = "enforced" if limit["enforced"] else "best effort"
        rows.append((name, setting(name, f"{limit['text']}, {how}")))
    rows += [("note", note) for note in status["notes"]]
    return table(rows)
