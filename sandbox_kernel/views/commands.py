"""Replies about commands, code and variables."""

from __future__ import annotations

from typing import Any

from ..text import printable
from .formatting import Table, View, format_time, join_lines


def result(found: dict[str, Any]) -> str:
    """What was streamed is not in it."""
    ending = "[timed out]" if found["timed_out"] else f"[exit status {found['exit_code']}]" * bool(found["exit_code"])
    return join_lines(found["stdout"], found["stderr"], ending)


def code(found: dict[str, Any]) -> str:
    shown = (
        data["text/plain"] if isinstance(data.get("text/plain"), str) else f"[{', '.join(data)}]"
        for data in found["outputs"]
    )
    error = found["error"] and (found["error"]["traceback"] or f"{found['error']['name']}: {found['error']['value']}")
    notices = (f"[sandbox] {notice}" for notice in found["notices"])
    return join_lines(found["stdout"], found["stderr"], *shown, error, "[timed out]" * found["timed_out"], *notices)


def runs(found: dict[str, Any]) -> str | Table:
    def row(run: dict[str, Any]) -> tuple[object, ...]:
        started = format_time(run["started"], "%H:%M:%S")
        command = printable(run["command"], 100)
        return (
            run["id"],
            run["name"] or run["kind"],
            _state(run),
            started,
            f"{run['duration']:.1f}s",
            run["by"],
            command,
        )

    heading = "ID", "NAME", "STATE", "STARTED", "TIME", "BY", "COMMAND"
    return Table(heading, list(map(row, found["runs"]))) if found["runs"] else "None."


def job(run: dict[str, Any]) -> str:
    return f"Job {run['name'] or run['id']}: {_state(run)}"


def variables(found: dict[str, Any]) -> str | Table:
    return Table(("NAME", "VALUE"), sorted(found["variables"].items())) if found["variables"] else "None are set."


def _state(run: dict[str, Any]) -> str:
    if run["state"] == "exited":
        return f"exited with {run['exit_code']}"
    return (
        f"{run['state']} ({run['cause']})" if run["cause"] not in (None, "timeout", "requested") else str(run["state"])
    )


def repository(found: dict[str, Any]) -> str:
    commit = f"at {found['commit'][:12]}" if found["commit"] else "with no commits"
    state = printable(f"{found['path']} is on {found['branch'] or 'no branch'}, {commit}.")
    notices = (f"[sandbox] {notice}" for notice in found["notices"])
    return join_lines(found["output"].rstrip(), *notices, state)


VIEWS: dict[str, View] = {
    "install": result,
    **dict.fromkeys(("git-clone", "git-checkout", "git-pull", "git-commit", "git-push"), repository),
    **dict.fromkeys(("exec", "shell"), result),
    "run-code": code,
    **dict.fromkeys(("terminate", "history", "ps"), runs),
    **dict.fromkeys(("bg", "kill"), job),
    "logs": lambda found: join_lines(found["output"]),
    **dict.fromkeys(("env-set", "env-unset", "env-list"), variables),
}
