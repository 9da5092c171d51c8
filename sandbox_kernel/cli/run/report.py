"""The report of a run, as `--json` prints it and as text. Hosts, paths and errors come from the guest."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ...api.files import FileChange
from ...api.messages import MountInfo
from ...api.network import Decision
from ...text import format_size, printable
from ...views.formatting import format_table, shell_command

Status = Literal["ok", "failed", "died", "timed_out", "interrupted"]
EXIT_STATUS: dict[Status, int] = {"ok": 0, "failed": 1, "died": 1, "timed_out": 124, "interrupted": 130}
_MAX_ROWS = 20
_ENDINGS = {"died": "the kernel died", "timed_out": "timed out"}
_LIMITS_IN_BYTES = ("memory", "disk", "volume", "output")


class Host(Struct):
    host: str
    port: int | None
    """None for a name that was only looked up."""
    decision: Decision
    reason: str
    count: int
    sent: int
    received: int


class Limit(Struct):
    limit: str
    value: float | None


class Effects(Struct, kw_only=True):
    hosts: list[Host] = []
    files: list[FileChange] = []
    more_files: int = 0
    """How many more files changed than `files` lists."""
    limits: list[Limit] = []


class Cell(Effects, kw_only=True):
    cell: int
    """The cell's execution count in the executed copy."""
    index: int
    """The cell's position among all the notebook's cells, from 0."""
    status: Status | Literal["not_run"] = "not_run"
    error: str | None = None
    seconds: float = 0.0


class Report(Struct, kw_only=True):
    notebook: str
    output: str
    status: Status
    sandbox: str
    folder: str
    allow_net: list[str]
    secrets: list[str]
    mounts: list[MountInfo]
    cells: list[Cell]
    outside_cells: Effects
    is_whole: bool
    """If false, `notes` says which lists are incomplete, and why."""
    pending: int
    """How many changes to the folder wait for review."""
    pending_before: int
    notes: list[str]


def format_report(report: Report) -> str:
    sections = [_section(_heading(cell), cell, cell.error) for cell in report.cells]
    sections.append(_section("Outside any cell", report.outside_cells))
    effects = "\n".join(filter(None, sections))
    if not effects and report.is_whole:
        effects = "No cell tried a host, changed a file or hit a limit."
    hosts = (host for part in (*report.cells, report.outside_cells) for host in part.hosts)
    advice = dict.fromkeys(_advice(host) for host in hosts if host.decision == "blocked")
    notes = [*report.notes, *advice, f"The executed copy is {report.output}"]
    parts = (_opening(report), effects, "\n".join(map(printable, notes)), _review(report))
    return "\n\n".join(filter(None, parts))


def _opening(report: Report) -> str:
    """Say how many cells ran, and what the sandbox was given."""
    ran = sum(cell.status != "not_run" for cell in report.cells)
    sentences = [f"Ran {ran} of {len(report.cells)} cells of {report.notebook}."]
    if report.allow_net:
        sentences.append(f"It could reach {', '.join(report.allow_net)}.")
    if report.secrets:
        sentences.append(f"It had the secrets {', '.join(report.secrets)}, and their hosts.")
    for mount in report.mounts:
        sentences.append(f"It could {'write' if mount.mode == 'rw' else 'read'} {mount.source}.")
    if not report.allow_net and not report.secrets:
        sentences.append("It had no network.")
    return printable(" ".join(sentences))


def _advice(host: Host) -> str:
    if host.reason == "not_allowed":
        return "To allow a blocked host, run it again with --allow-net HOST."
    return "Where a host has a reason beside it, the executed copy says what would allow it."


def _heading(cell: Cell) -> str:
    if cell.status == "ok":
        return f"Cell {cell.cell}"
    return f"Cell {cell.cell}: {_ENDINGS.get(cell.status, cell.status)}"


def _section(heading: str, effects: Effects, error: str | None = None) -> str:
    rows = [
        *_limited_rows("host", [_host(host) for host in effects.hosts]),
        *_limited_rows("file", [_file(change) for change in effects.files], effects.more_files),
        *(("limit", _limit(limit)) for limit in effects.limits),
        *([("error", error)] if error else []),
    ]
    return f"{heading}\n{format_table([('', *row) for row in rows])}" if rows else ""


def _limited_rows(kind: str, texts: Sequence[str], more: int = 0) -> list[tuple[str, str]]:
    rows = [(kind, text) for text in texts[:_MAX_ROWS]]
    more += len(texts[_MAX_ROWS:])
    if more:
        rows.append((kind, f"and {more:,} more"))
    return rows


def _host(host: Host) -> str:
    text = f"{host.decision} {host.host}"
    if host.port is not None:
        text += f":{host.port}"
    if host.count > 1:
        text += f", {host.count} times"
    if host.decision == "allowed":
        text += f", sent {format_size(host.sent)}, received {format_size(host.received)}"
    elif host.reason != "not_allowed":
        text += f" ({host.reason})"
    return text


def _file(change: FileChange) -> str:
    text = f"{change.kind} {change.path}"
    return f"{text} ({change.held})" if change.held else text


def _limit(limit: Limit) -> str:
    if limit.value is None:
        return limit.limit
    figure = format_size(int(limit.value)) if limit.limit in _LIMITS_IN_BYTES else f"{limit.value:g}"
    unit = " s" if limit.limit in ("timeout", "kernel_lifetime") else ""
    return f"{limit.limit} ({figure}{unit})"


def _review(report: Report) -> str:
    if not report.pending:
        return ""
    waiting = "1 change waits" if report.pending == 1 else f"{report.pending:,} changes wait"
    earlier = ""
    if report.pending_before:
        earlier = f" Before this run there were {report.pending_before:,}, and its code saw them."
    verbs = (f"  {shell_command(['jupyter', 'sandbox', verb, report.folder])}" for verb in ("diff", "apply", "discard"))
    return "\n".join([f"{waiting} for review.{earlier} To see, keep or drop them:", *verbs])
