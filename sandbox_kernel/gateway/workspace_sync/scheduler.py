"""Decide when a sandbox's workspace is synced, and tell the user what each sync found."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...api import commands
from ...engines import Progress
from ...errors import SandboxError
from ...planning import Plan
from ...policy.folders import LAYER
from ...text import printable
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..monitor.disk import DiskMeter
from ..relay import CellSummary
from ..sandbox.feature import Feature
from ..sandbox.notices import WORKSPACE_SYNC
from ..sandbox.sandbox import Sandbox
from .client import GuestSyncClient
from .sync_pass import SyncBudget, SyncReport
from .synced_folder import SyncedFolder

_INTERVAL = 1.0
_PAUSE_FACTOR = 20
"""The pause between two periodic syncs is at least this many times as long as a sync takes."""
_MEASURE_INTERVAL = 10.0
_LAST_SYNC_TIMEOUT = 600
_JOB_OPERATIONS = {operation.name for operation in (commands.KILL, commands.LOGS, commands.PS, commands.TERMINATE)}
"""These operations do not ask for a box, but their callers expect to see the files that a job has written."""

log = logging.getLogger(__name__)


class WorkspaceSync(Feature):
    """Keeps one sandbox's workspace equal on the host and in the box. It does nothing if the engine mounts it."""

    def __init__(self, sandbox: Sandbox, disk: DiskMeter) -> None:
        self._uses = 0
        """How many times the box has been handed to a caller, who may have changed its files."""
        self._is_behind = False
        """True if the volume may hold work that the host lacks."""
        self._booter = sandbox.booter
        self._notices = sandbox.notices
        self._disk = disk
        self._plan: Plan | None = None
        self._connection: AgentConnection | None = None
        self._client: GuestSyncClient | None = None
        self._budget = SyncBudget(Path())
        self._folders: defaultdict[str, SyncedFolder] = defaultdict(SyncedFolder)
        self._thread = ThreadPoolExecutor(1)
        """A thread for this sandbox alone, because a slow guest can block it."""
        self._lock = asyncio.Lock()
        self._next_sync: asyncio.Task[SandboxError | None] | None = None
        """A sync that waits for the lock, and so has not listed anything yet."""
        self._took = 0.0
        self._next_measurement = 0.0
        self._last_report = SyncReport()
        self._last_problem: str | None = None
        self._host_failed = False
        self._has_saved = False

    @property
    def has_unsaved_work(self) -> bool:
        return self._is_behind

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        """Fill a new box before any of the guest's code runs, and fetch its last changes before it stops."""
        self._connection = None
        self._next_sync = None
        if box.plan.box.synced:
            await self._fill(box.connection, box.plan, progress)
        yield
        if self._connection and box.alive:
            try:
                async with asyncio.timeout(_LAST_SYNC_TIMEOUT):
                    self._is_behind = bool(await self.sync()) or self._host_failed
            except TimeoutError:
                log.debug("The last sync of the workspace timed out")

    async def reconfigured(self, box: RunningBox) -> None:
        """Follow the new plan's `disk` limit, and its workspace if that has moved."""
        if self._connection:
            async with self._lock:
                self._plan = box.plan
                self._budget.limit = box.plan.disk

    async def _fill(self, connection: AgentConnection, plan: Plan, progress: Progress) -> None:
        self._next_measurement = 0.0
        self._budget.replaced = plan.folders.runtime_paths.state / "replaced"
        self._budget.limit = plan.disk
        async with self._lock:
            for folder in self._folders.values():
                folder.close()
        self._connection = connection
        self._plan = plan
        slow = asyncio.get_running_loop().call_later(2, progress, printable(f"Sending {plan.workspace.path}"))
        try:
            if error := await self.sync():
                raise error
        finally:
            slow.cancel()
        self._is_behind = plan.box.synced[0].is_lasting
        connection.tasks.spawn(self._sync_periodically())

    async def before_use(self, box: RunningBox) -> None:
        self._uses += 1
        await self.sync()

    async def after_cell(self, cell: CellSummary) -> None:
        await self.sync()

    @contextlib.asynccontextmanager
    async def during_call(self, operation: str) -> AsyncIterator[None]:
        """Sync after a call that used the box, even a failed one, so that its caller finds what it wrote."""
        uses = self._uses
        failure = None
        try:
            yield
        except SandboxError as error:
            failure = error
        if self._uses != uses or operation in _JOB_OPERATIONS:
            await self.sync()
        if failure:
            raise failure

    async def wipe(self) -> None:
        """Remove the engine's copy of the workspace. The box must have ended."""
        async with self._lock:
            await self._booter.discard_volumes(list(self._folders))
            while self._folders:
                self._folders.popitem()[1].close()
            self._is_behind = False
            self._budget.added = 0
            self._disk.report_remote_use(0)

    async def after_destroy(self) -> None:
        """Remove the engine's volumes, except one with work that never came back."""
        async with self._lock:
            self._thread.shutdown(wait=False)
            for folder in self._folders.values():
                folder.close()
        spared = [self._plan.box.synced[0].volume] if self._plan and self._is_behind else []
        if spared:
            log.debug("Keeping the volume %s, which may hold work that the host lacks", spared[0])
        for place in await self._booter.release_volumes(spared):
            self._notify(f"The sandbox's last changes may not have come back, so {place} is kept. Remove it yourself.")

    async def measure_now(self) -> None:
        """Sync, and give the disk meter a new reading of the engine's disk."""
        self._next_measurement = 0.0
        await self.sync()

    async def _sync_periodically(self) -> None:
        while True:
            await asyncio.sleep(max(_INTERVAL, _PAUSE_FACTOR * self._took))
            await self.sync()

    async def sync(self) -> SandboxError | None:
        """Return once each side has the other's changes up to now, or the user has been told of the returned error.

        Callers share the next sync, which goes on if they leave.
        """
        connection = self._connection
        if not (connection and connection.alive):
            return None
        if self._next_sync is None:
            self._next_sync = asyncio.create_task(self._run_sync(connection))
        return await asyncio.shield(self._next_sync)

    async def _run_sync(self, connection: AgentConnection) -> SandboxError | None:
        async with self._lock:
            self._next_sync = None
            report = SyncReport()
            failure = None
            added_before = self._budget.added
            try:
                if not (self._client and self._client.connection is connection):
                    self._client = await GuestSyncClient.open(connection)
                client = self._client
                await asyncio.get_running_loop().run_in_executor(self._thread, self._sync_folders, client, report)
                self._disk.report_remote_use(client.used + report.unsynced)
            except OSError as error:
                failure = SandboxError("sync_failed", f"The host's disk failed: {error}.", "Check its free space.")
            except SandboxError as error:
                failure = error
            except Exception as error:  # usually a ProtocolError
                connection.fail(error)
            if self._budget.added > added_before:
                self._disk.look_soon()  # other writers can hide this growth from the free-space check
            if failure and self._client:
                self._client.close()
                self._client = None
            self._host_failed = report.is_behind
            self._announce(report, failure if connection.alive else None)
            return failure if connection.alive else connection.lost()

    def _sync_folders(self, client: GuestSyncClient, report: SyncReport) -> None:
        assert self._plan
        began = time.monotonic()
        measured = [LAYER] if began > self._next_measurement else []
        masked = self._plan.mount_plan.masked if self._plan.workspace.shared else None
        for synced in self._plan.box.synced:
            self._folders[synced.volume].sync(synced, client, self._budget, report, measured, masked)
            if measured:  # once is enough
                self._next_measurement = began + _MEASURE_INTERVAL
                measured = []
        took = time.monotonic() - began
        self._took = min(took, 2 * self._took + 0.01)  # one long transfer does not mean that the next sync is slow

    def _announce(self, report: SyncReport, failure: SandboxError | None) -> None:
        """Tell the user what a sync found. A problem that the last sync had too is not repeated."""
        if report.has_saved and not self._has_saved:
            self._has_saved = True
            self._notices.keep(f"Your files that the sandbox replaced or deleted are kept in {self._budget.replaced}.")
        for line in report.notices(self._last_report):
            self._notify(line)
        self._last_report = report
        problem = f"The workspace is not being synced. {failure.message} {failure.hint}" if failure else None
        if problem and problem != self._last_problem:
            self._notify(problem)
        self._last_problem = problem

    def _notify(self, text: str) -> None:
        self._notices.show(text, WORKSPACE_SYNC, keep=True)
