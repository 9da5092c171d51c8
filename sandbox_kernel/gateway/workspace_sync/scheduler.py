"""When a sandbox's workspace is synced, and what the user is told of it."""

import asyncio
import contextlib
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
from ...wire.mux import ProtocolError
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
_IDLE_SHARE = 20
"""A workspace that takes long to look through is looked at less often."""
_MEASURE_INTERVAL = 10.0
_LAST_ROUND = 600
_JOB_OPERATIONS = {operation.name for operation in (commands.KILL, commands.LOGS, commands.PS, commands.TERMINATE)}
"""These ask for no box, but their callers learn how far a job has come."""


class WorkspaceSync(Feature):
    """Keeps one sandbox's workspace equal on the host and in the box. It does nothing if the engine mounts it."""

    def __init__(self, sandbox: Sandbox, disk: DiskMeter) -> None:
        self._uses = 0
        """How often the box has been handed to somebody, who may have changed its files."""
        self._is_behind = False
        """Whether the volume may hold work that the host lacks."""
        self._booter = sandbox.booter
        self._notices = sandbox.notices
        self._disk = disk
        self._plan: Plan | None = None
        self._connection: AgentConnection | None = None
        self._far: GuestSyncClient | None = None
        self._account = SyncBudget(Path())
        self._pairs: defaultdict[str, SyncedFolder] = defaultdict(SyncedFolder)
        self._thread = ThreadPoolExecutor(1)
        """Its own, since a slow guest holds it."""
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[SandboxError | None] | None = None
        self._took = self._measure_at = 0.0
        self._last_report = SyncReport()
        self._last_problem: str | None = None
        self._host_failed = self._has_saved = False

    @property
    def has_unsaved_work(self) -> bool:
        return self._is_behind

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        """Fill a new box before any of the guest's code runs, and fetch its last changes before it stops."""
        self._connection = self._next = None
        if box.plan.box.synced:
            await self._fill(box.connection, box.plan, progress)
        yield
        if self._connection and box.alive:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_ROUND):
                    self._is_behind = bool(await self._sync()) or self._host_failed

    async def reconfigured(self, box: RunningBox) -> None:
        if self._connection:
            async with self._turn:
                self._plan = box.plan
                self._account.limit = box.plan.disk

    async def _fill(self, connection: AgentConnection, plan: Plan, progress: Progress) -> None:
        self._measure_at = 0.0
        self._account.replaced, self._account.limit = plan.folders.places.state / "replaced", plan.disk
        async with self._turn:
            for pair in self._pairs.values():
                pair.close()
        self._connection, self._plan = connection, plan
        slow = asyncio.get_running_loop().call_later(2, progress, printable(f"Sending {plan.workspace.path}"))
        try:
            if error := await self._sync():
                raise error
        finally:
            slow.cancel()
        self._is_behind = plan.box.synced[0].is_lasting
        connection.tasks.spawn(self._keep_up())

    async def sync(self) -> None:
        """Returns once what either side had done by now has crossed, or the user has been told why not."""
        await self._sync()

    async def before_use(self, box: RunningBox) -> None:
        self._uses += 1
        await self._sync()

    async def after_cell(self, cell: CellSummary) -> None:
        await self._sync()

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
            await self._sync()
        if failure:
            raise failure

    async def wipe(self) -> None:
        """Remove the engine's copy of the workspace. The box must have ended."""
        async with self._turn:
            await self._booter.discard_volumes(list(self._pairs))
            while self._pairs:
                self._pairs.popitem()[1].close()
            self._is_behind = False
            self._account.added = 0
            self._disk.report_remote_use(0)

    async def after_destroy(self) -> None:
        """Remove the engine's volumes, except one with work that never came back."""
        async with self._turn:
            self._thread.shutdown(wait=False)
            for pair in self._pairs.values():
                pair.close()
        spared = [self._plan.box.synced[0].volume] if self._plan and self._is_behind else []
        for place in await self._booter.release_volumes(spared):
            self._tell(f"The sandbox's last changes may not have come back, so {place} is kept. Remove it yourself.")

    async def measure_now(self) -> None:
        """Sync, and give the disk meter a new reading of the engine's disk."""
        self._measure_at = 0.0
        await self._sync()

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(max(_INTERVAL, _IDLE_SHARE * self._took))
            await self._sync()

    async def _sync(self) -> SandboxError | None:
        """Callers share the next round, which goes on even if they leave."""
        connection = self._connection
        if not (connection and connection.alive):
            return None
        self._next = working = self._next or asyncio.create_task(self._round(connection))
        return await asyncio.shield(working)

    async def _round(self, connection: AgentConnection) -> SandboxError | None:
        async with self._turn:
            self._next, report, failure = None, SyncReport(), None
            added_before = self._account.added
            try:
                far = self._far = (
                    self._far
                    if self._far and self._far.connection is connection
                    else await GuestSyncClient.open(connection)
                )
                await asyncio.get_running_loop().run_in_executor(self._thread, self._work, far, report)
                self._disk.report_remote_use(far.used + report.unsynced)
            except ProtocolError as error:
                connection.fail(error)
            except OSError as error:
                failure = SandboxError("sync_failed", f"The host's disk failed: {error}.", "Check its free space.")
            except SandboxError as error:
                failure = error
            except Exception as error:
                connection.fail(error)
            if self._account.added > added_before:
                self._disk.look_soon()  # other writers can hide this growth from the free-space check
            if failure and self._far:
                self._far.close()
                self._far = None
            self._host_failed = report.is_behind
            self._announce(report, failure if connection.alive else None)
            return failure if connection.alive else connection.lost()

    def _work(self, far: GuestSyncClient, report: SyncReport) -> None:
        assert self._plan
        began = time.monotonic()
        measured = [LAYER] if began > self._measure_at else []
        masked = self._plan.mount_plan.masked if self._plan.workspace.shared else None
        for synced in self._plan.box.synced:
            self._pairs[synced.volume].sync(synced, far, self._account, report, measured, masked)
            self._measure_at, measured = began + _MEASURE_INTERVAL if measured else self._measure_at, []
        took = time.monotonic() - began
        self._took = min(took, 2 * self._took + 0.01)  # one long transfer says nothing of the next look

    def _announce(self, report: SyncReport, failure: SandboxError | None) -> None:
        """Tell the user what a round found. A problem that the last round had too is not repeated."""
        if report.has_saved and not self._has_saved:
            self._has_saved = True
            self._notices.keep(f"Your files that the sandbox replaced or deleted are kept in {self._account.replaced}.")
        for line in report.notices(self._last_report):
            self._tell(line)
        self._last_report = report
        problem = f"The workspace is not being synced. {failure.message} {failure.hint}" if failure else None
        if problem and problem != self._last_problem:
            self._tell(problem)
        self._last_problem = problem

    def _tell(self, text: str) -> None:
        self._notices.show(text, WORKSPACE_SYNC, keep=True)
