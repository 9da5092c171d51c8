"""What each cell did, from the gateway's records and the folder's copy. None of it is the kernel's word."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping

from ... import client
from ...api import telemetry as insight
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
"""Listed for each cell."""


class EffectTracker:
    def __init__(self, session: client.Session, notes: list[str]) -> None:
        self.sandbox = self.folder = ""
        self.is_whole = True
        self.pending: dict[str, PendingChange] = {}
        self.kernel_end: str | None = None
        """Why the kernel ended, if it did by itself."""
        self._session, self._notes = session, notes
        self._cursor = 0

    async def begin(self, folder: str, held: contextlib.ExitStack, say: Callable[[str], None]) -> None:
        """Once it is this run's turn. The changes that wait there already are not its own."""
        self.folder, turn = folder, held.enter_context(reviews.open_run_lock(RuntimePaths.locate(), folder))
        if not try_lock(turn.fileno()):
            say(f"Waiting for another run in {folder}")
            while not try_lock(turn.fileno()):
                await asyncio.sleep(0.2)
        with self._noting("files"):
            self.pending = await asyncio.to_thread(self._pending)

    async def look(self, effects: Effects) -> None:
        """Add the files and the limits since the last look."""
        with self._noting("files"):
            before, self.pending = self.pending, await asyncio.to_thread(self._pending)
            effects.files += _between(before, self.pending)
            effects.more_files += len(effects.files[MAX_FILES:])
            del effects.files[MAX_FILES:]
        with self._noting("limits"):
            wanted = {"sandbox": self.sandbox, "kind": ["limit-exceeded", "kernel-ended"], "limit": insight.MAX_PAGE}
            while (page := await self._session.invoke(insight.EVENTS, {**wanted, "after": self._cursor})).events:
                self._cursor = page.cursor
                for event in page.events:
                    if event.kind == "kernel-ended":
                        if event.details["kernel"] == "notebook":
                            self.kernel_end = event.details["message"]
                        continue
                    limit = Limit(event.details["limit"], event.details.get("value"))
                    if limit.limit != "events" and limit not in effects.limits:  # that one is the record's own
                        effects.limits.append(limit)

    async def note_company(self) -> None:
        """A notebook in review has the same copy."""
        with self._noting("files"):
            listed = (await self._session.invoke(LIST, {})).sandboxes
            here = (box for box in listed if (box.workspace, box.workspace_mode) == (self.folder, "review"))
            if names := [box.name for box in here if box.id != self.sandbox]:
                self._notes.append(f"{some_of(names)} had the same copy, and may have changed some of these files.")

    async def add_hosts(self, by_cell_id: Mapping[str | None, Effects]) -> None:
        """None stands for between cells."""
        with self._noting("hosts"):
            try:
                log = await self._session.invoke(NET_LOG, {"sandbox": self.sandbox, "limit": MAX_LOG_ENTRIES})
            except SandboxError as error:
                if error.reason == "not_found":  # it made no connection
                    return
                raise
            for e in log.entries:
                by_cell_id[e.cell_id].hosts.append(
                    Host(e.host, e.port, e.decision, e.reason, e.count, e.sent, e.received)
                )

    def _pending(self) -> dict[str, PendingChange]:
        places, folder = RuntimePaths.locate(), self.folder
        if not reviews.has_copy(places, folder):
            return {}
        with WorkspaceCopy.open(reviews.review_dir(places, folder), folder) as copy:
            return {change.path: change for change in copy.changes()}

    @contextlib.contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        """A guest can make its copy too large to list. The report must then say so, and not pass for a clean one."""
        try:
            yield
        except SandboxError as error:
            self.is_whole = False
            self._notes.append(f"The list of {what} is not whole. {error.message} {error.hint}")


def _between(before: Mapping[str, PendingChange], after: Mapping[str, PendingChange]) -> Iterator[FileChange]:
    for path in sorted({*before, *after}):
        old, new = before.get(path), after.get(path)
        if old and new and old.copy == new.copy:
            continue
        # With no change pending, the copy's file is the real one, or there is neither.
        was = old.copy if old else new and new.kind != "added"
        now = new.copy if new else old and old.kind != "added"
        conflict, held = (new.conflict, new.held) if new else (False, None)
        yield FileChange(printable(path), "deleted" if not now else "modified" if was else "added", conflict, held)
