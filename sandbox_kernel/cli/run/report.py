"""The report of a run: tracking what each cell did, and showing that as `--json` prints it or as text.

Effects come from the gateway's records and the folder's copy, never from the kernel. The hosts, paths and errors in
them are still the guest's text.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from ... import client
from ...api import telemetry
from ...api.files import FileChange
from ...api.lifecycle import LIST
from ...api.messages import MountInfo
from ...api.network import MAX_LOG_ENTRIES, NET_LOG, Decision
from ...api.paths import RuntimePaths, try_lock
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.workspace_copy import PendingChange, WorkspaceCopy
from ...text import format_size, printable, some_of
from ...views.formatting import format_table, shell_command

Status = Literal["ok", "failed", "died", "timed_out", "interrupted"]
EXIT_STATUS: dict[Status, int] = {"ok": 0, "failed": 1, "died": 1, "timed_out": 124, "interrupted": 130}
_MAX_ROWS = 20
_ENDINGS = {"died": "the kernel died", "timed_out": "timed out"}
_LIMITS_IN_BYTES = ("memory", "disk", "volume", "output")

MAX_FILES = 1000
"""The most files that are listed for one cell."""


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


class EffectTracker:
    """Collects the files, limits and hosts of one run. It adds its remarks to `notes`."""

    def __init__(self, session: client.Session, notes: list[str]) -> None:
        self.sandbox = ""
        self.folder = ""
        self.is_whole = True
        self.pending: dict[str, PendingChange] = {}
        self.kernel_end: str | None = None
        """Why the kernel ended, if it ended by itself."""
        self._session = session
        self._notes = notes
        self._cursor = 0

    async def begin(self, folder: str, stack: contextlib.ExitStack, say: Callable[[str], None]) -> None:
        """Wait until no other run uses the folder. Then note the pending changes, which are not this run's."""
        self.folder = folder
        lock_file = stack.enter_context(reviews.open_run_lock(RuntimePaths.locate(), folder))
        if not try_lock(lock_file.fileno()):
            say(f"Waiting for another run in {folder}")
            while not try_lock(lock_file.fileno()):
                await asyncio.sleep(0.2)
        with self._reporting_gaps("files"):
            self.pending = await asyncio.to_thread(self._pending_changes)

    async def collect(self, effects: Effects) -> None:
        """Add to `effects` the files changed and the limits hit since the last call."""
        with self._reporting_gaps("files"):
            before = self.pending
            self.pending = await asyncio.to_thread(self._pending_changes)
            effects.files += _changes_between(before, self.pending)
            effects.more_files += len(effects.files[MAX_FILES:])
            del effects.files[MAX_FILES:]
        with self._reporting_gaps("limits"):
            query = {"sandbox": self.sandbox, "kind": ["limit-exceeded", "kernel-ended"], "limit": telemetry.MAX_PAGE}
            while (page := await self._session.invoke(telemetry.EVENTS, {**query, "after": self._cursor})).events:
                self._cursor = page.cursor
                for event in page.events:
                    if event.kind == "kernel-ended":
                        if event.details["kernel"] == "notebook":
                            self.kernel_end = event.details["message"]
                        continue
                    limit = Limit(event.details["limit"], event.details.get("value"))
                    if limit.limit != "events" and limit not in effects.limits:  # "events" limits only the event log
                        effects.limits.append(limit)

    async def note_other_sandboxes(self) -> None:
        """Add a note if other sandboxes in review share this folder's copy."""
        with self._reporting_gaps("files"):
            listed = (await self._session.invoke(LIST, {})).sandboxes
            sharing = (other for other in listed if (other.workspace, other.workspace_mode) == (self.folder, "review"))
            if names := [other.name for other in sharing if other.id != self.sandbox]:
                self._notes.append(f"{some_of(names)} had the same copy, and may have changed some of these files.")

    async def add_hosts(self, by_cell_id: Mapping[str | None, Effects]) -> None:
        """Add each logged connection to its cell's effects. The key None gets those outside any cell."""
        with self._reporting_gaps("hosts"):
            try:
                log = await self._session.invoke(NET_LOG, {"sandbox": self.sandbox, "limit": MAX_LOG_ENTRIES})
            except SandboxError as error:
                if error.reason == "not_found":  # it made no connection
                    return
                raise
            for entry in log.entries:
                by_cell_id[entry.cell_id].hosts.append(
                    Host(entry.host, entry.port, entry.decision, entry.reason, entry.count, entry.sent, entry.received)
                )

    def _pending_changes(self) -> dict[str, PendingChange]:
        paths = RuntimePaths.locate()
        folder = self.folder
        if not reviews.has_copy(paths, folder):
            return {}
        with WorkspaceCopy.open(reviews.review_dir(paths, folder), folder) as copy:
            return {change.path: change for change in copy.changes()}

    @contextlib.contextmanager
    def _reporting_gaps(self, what: str) -> Iterator[None]:
        """Turn an error into a note that the report is incomplete.

        A guest can make its copy too large to list. The report must then not look like a clean one.
        """
        try:
            yield
        except SandboxError as error:
            self.is_whole = False
            self._notes.append(f"The list of {what} is incomplete. {error.message} {error.hint}")


def _changes_between(before: Mapping[str, PendingChange], after: Mapping[str, PendingChange]) -> Iterator[FileChange]:
    """Yield the changes to the copy between two listings of what is pending."""
    for path in sorted({*before, *after}):
        old = before.get(path)
        new = after.get(path)
        if old and new and old.copy == new.copy:
            continue
        # Where no change is pending, the copy has the file if and only if the real folder has it.
        existed = old.copy if old else new and new.kind != "added"
        exists = new.copy if new else old and old.kind != "added"
        kind: Literal["added", "modified", "deleted"] = "modified" if existed else "added"
        if not exists:
            kind = "deleted"
        if new:
            yield FileChange(printable(path), kind, new.conflict, new.held)
        else:
            yield FileChange(printable(path), kind, conflict=False, held=None)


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
