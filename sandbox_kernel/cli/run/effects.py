"""Tracking what each cell did, from the gateway's records and the folder's copy. Nothing comes from the kernel."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from ... import client
from ...api import telemetry
from ...api.files import FileChange
from ...api.lifecycle import LIST
from ...api.network import MAX_LOG_ENTRIES, NET_LOG
from ...api.paths import RuntimePaths, try_lock
from ...errors import SandboxError
from ...hostfs import reviews
from ...hostfs.workspace_copy import PendingChange, WorkspaceCopy
from ...text import printable, some_of
from .report import Effects, Host, Limit

MAX_FILES = 1000
"""The most files that are listed for one cell."""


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
