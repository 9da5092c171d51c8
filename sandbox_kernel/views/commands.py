"""Views of the replies about commands, code, jobs, environment variables, packages and Git."""

from __future__ import annotations

from ..text import printable
from .formatting import Reply, Table, View, format_time, join_blocks


def command_result(reply: Reply) -> str:
    """Show a command's output and how it ended. Output that was streamed is not in the reply."""
    ending = None
    if reply["timed_out"]:
        ending = "[timed out]"
    elif reply["exit_code"]:
        ending = f"[exit status {reply['exit_code']}]"
    return join_blocks(reply["stdout"], reply["stderr"], ending)


def code_result(reply: Reply) -> str:
    blocks = [reply["stdout"], reply["stderr"]]
    for output in reply["outputs"]:
        text = output.get("text/plain")
        blocks.append(text if isinstance(text, str) else f"[{', '.join(output)}]")
    if error := reply["error"]:
        blocks.append(error["traceback"] or f"{error['name']}: {error['value']}")
    if reply["timed_out"]:
        blocks.append("[timed out]")
    return join_blocks(*blocks, *_notices(reply))


def runs(reply: Reply) -> str | Table:
    rows = [
        (
            run["id"],
            run["name"] or run["kind"],
            _state(run),
            format_time(run["started"], "%H:%M:%S"),
            f"{run['duration']:.1f}s",
            run["by"],
            printable(run["command"], 100),
        )
        for run in reply["runs"]
    ]
    return Table(("ID", "NAME", "STATE", "STARTED", "TIME", "BY", "COMMAND"), rows) if rows else "No commands or jobs."


def job(run: Reply) -> str:
    return f"Job {run['name'] or run['id']}: {_state(run)}"


def env(reply: Reply) -> str | Table:
    return Table(("NAME", "VALUE"), sorted(reply["variables"].items())) if reply["variables"] else "None are set."


def repository(reply: Reply) -> str:
    commit = f"at {reply['commit'][:12]}" if reply["commit"] else "with no commits"
    state = printable(f"{reply['path']} is on {reply['branch'] or 'no branch'}, {commit}.")
    return join_blocks(reply["output"].rstrip(), *_notices(reply), state)


def _notices(reply: Reply) -> list[str]:
    return [f"[sandbox] {notice}" for notice in reply["notices"]]


def _state(run: Reply) -> str:
    if run["state"] == "exited":
        return f"exited with {run['exit_code']}"
    if run["cause"] in (None, "timeout", "requested"):  # the state says as much
        return str(run["state"])
    return f"{run['state']} ({run['cause']})"


VIEWS: dict[str, View] = {
    **dict.fromkeys(("exec", "shell", "install"), command_result),
    "run-code": code_result,
    **dict.fromkeys(("terminate", "history", "ps"), runs),
    **dict.fromkeys(("bg", "kill"), job),
    "logs": lambda reply: join_blocks(reply["output"]),
    **dict.fromkeys(("env-set", "env-unset", "env-list"), env),
    **dict.fromkeys(("git-clone", "git-checkout", "git-pull", "git-commit", "git-push"), repository),
}
