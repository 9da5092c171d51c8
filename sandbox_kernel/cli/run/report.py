"""What a run did, as `--json` prints it and in words. Hosts, paths and errors are a guest's text."""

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
_SHOWN = 20
_ENDINGS = {"died": "the kernel died", "timed_out": "timed out"}
_SIZES = ("memory", "disk", "volume", "output")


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
    """Those that are not listed."""
    limits: list[Limit] = []


class Cell(Effects, kw_only=True):
    cell: int
    """Its number in the executed copy."""
    index: int
    """Its place among all the notebook's cells, from 0."""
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
    """If not, `notes` says which of the lists lack something, and why."""
    pending: int
    """How many changes to the folder wait for review."""
    pending_before: int
    notes: list[str]


def in_words(report: Report) -> str:
    ran = sum(cell.status != "not_run" for cell in report.cells)
    given = [
        f"It could reach {', '.join(report.allow_net)}." if report.allow_net else "",
        f"It had the secrets {', '.join(report.secrets)}, and their hosts." if report.secrets else "",
        *(f"It could {'write' if mount.mode == 'rw' else 'read'} {mount.source}." for mount in report.mounts),
        "It had no network." * (not report.allow_net and not report.secrets),
    ]
    opening = [f"Ran {ran} of {len(report.cells)} cells of {report.notebook}.", *filter(None, given)]
    sections = [
        *(_section(_heading(cell), cell, cell.error) for cell in report.cells),
        _section("Outside any cell", report.outside_cells),
    ]
    hosts = (host for each in (*report.cells, report.outside_cells) for host in each.hosts)
    notes = [*report.notes, *dict.fromkeys(_advice(host) for host in hosts if host.decision == "blocked")]
    parts = (
        printable(" ".join(opening)),
        "\n".join(filter(None, sections)) or "No cell tried a host, changed a file or hit a limit." * report.is_whole,
        "\n".join(map(printable, [*notes, f"The executed copy is {report.output}"])),
        _review(report),
    )
    return "\n\n".join(filter(None, parts))


def _advice(host: Host) -> str:
    if host.reason == "not_allowed":
        return "To allow a blocked host, run it again with --allow-net HOST."
    return "Where a host has a reason beside it, the executed copy says what would allow it."


def _heading(cell: Cell) -> str:
    return f"Cell {cell.cell}" + f": {_ENDINGS.get(cell.status, cell.status)}" * (cell.status != "ok")


def _section(heading: str, effects: Effects, error: str | None = None) -> str:
    rows = [
        *_some("host", [_host(host) for host in effects.hosts]),
        *_some("file", [_file(change) for change in effects.files], effects.more_files),
        *(("limit", _limit(limit)) for limit in effects.limits),
        *([("error", error)] if error else []),
    ]
    return f"{heading}\n{format_table([('', *row) for row in rows])}" if rows else ""


def _some(kind: str, texts: Sequence[str], more: int = 0) -> list[tuple[str, str]]:
    more += len(texts[_SHOWN:])
    return [(kind, text) for text in (*texts[:_SHOWN], *[f"and {more:,} more"] * bool(more))]


def _host(host: Host) -> str:
    place = host.host if host.port is None else f"{host.host}:{host.port}"
    carried = f", sent {format_size(host.sent)}, received {format_size(host.received)}"
    times = f", {host.count} times" * (host.count > 1)
    why = f" ({host.reason})" * (host.reason != "not_allowed")
    return f"{host.decision} {place}{times}{carried if host.decision == 'allowed' else why}"


def _file(change: FileChange) -> str:
    return f"{change.kind} {change.path}" + f" ({change.held})" * bool(change.held)


def _limit(limit: Limit) -> str:
    if limit.value is None:
        return limit.limit
    figure = format_size(int(limit.value)) if limit.limit in _SIZES else f"{limit.value:g}"
    return f"{limit.limit} ({figure}{' s' * (limit.limit in ('timeout', 'kernel_lifetime'))})"


def _review(report: Report) -> str:
    if not report.pending:
        return ""
    waiting = "1 change waits" if report.pending == 1 else f"{report.pending:,} changes wait"
    earlier = f" Before this run there were {report.pending_before:,}, and its code saw them." * (
        report.pending_before > 0
    )
    verbs = (f"  {shell_command(['jupyter', 'sandbox', verb, report.folder])}" for verb in ("diff", "apply", "discard"))
    return "\n".join([f"{waiting} for review.{earlier} To see, keep or drop them:", *verbs])
