"""Watch a running box: keep its protected files protected, and its disk use within the limits.

The checks run four times a second while the box runs code, and before and after each cell.
"""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from ...aio import to_thread_uncancellable
from ...engines import Progress
from ...engines.poller import POLLER
from ...errors import SandboxError
from ...planning import AttachedVolume, Plan
from ...text import format_size, printable, some_of
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..box.protected_mounts import ProtectedMounts
from ..relay import CellSummary, Execution
from ..sandbox.feature import Feature
from ..sandbox.notices import FULL_DISKS
from ..sandbox.sandbox import Sandbox
from .disk import DiskMeter
from .unsafe_files import AutorunFileDetector, SetuidFiles

_INTERVAL = 0.25
_IDLE_INTERVAL = 5.0
"""The seconds between two checks of idle boxes. All idle boxes take turns."""
_PROTECT_ATTEMPTS = 5
_QUICK_CELL = 0.05
"""A cell that succeeds in fewer seconds is not checked when it ends. The next periodic check covers it."""
_WRITING_OPERATIONS = {
    "exec",
    "run-code",
    "write",
    "write-bytes",
    "mv",
    "upload",
    "git-clone",
    "git-checkout",
    "git-pull",
}
"""The operations by which a sandbox may write its workspace."""
_ABOUT_CLONES = " But a .git that the sandbox's `git clone` operation made stays writable until this sandbox ends."

log = logging.getLogger(__name__)


@dataclass
class _WatchedBox:
    connection: AgentConnection
    plan: Plan
    mounts: ProtectedMounts
    process_refusals: int = 0
    warned_of_disk: bool = False
    warned_after_cell: bool = False
    """True if that warning came only once the cell had ended, so that nothing has been interrupted yet."""


class BoxMonitor(Feature):
    """Keeps one sandbox's protected files protected, and its disk use within the limit."""

    def __init__(self, sandbox: Sandbox, disk: DiskMeter, measure_remote: Callable[[], Awaitable[None]]) -> None:
        """`measure_remote` brings `disk` up to date with what a box has written on another machine."""
        self.disk = disk
        self._measure_remote = measure_remote
        self._record = sandbox.record
        self._notices = sandbox.notices
        self._relay = sandbox.relay
        self._autorun_files = AutorunFileDetector()
        self._setuid = SetuidFiles()
        self._watched: _WatchedBox | None = None
        self._checked_cell: Execution | None = None
        """The cell that was running when the credential files were last checked."""
        self._writers = 0
        """How many calls are under way that may write to the workspace."""
        self._protection_changed = asyncio.Event()
        self._requested_check: asyncio.Task[None] | None = None
        self._protection_lock = asyncio.Lock()
        self._disk_lock = asyncio.Lock()
        self._search_lock = asyncio.Lock()
        self._full_notices: dict[str | None, str] = {}
        """The notice about each volume that is full, by name. The sandbox's own disk is under None."""

    def _include(self, plan: Plan) -> None:
        folders = list(plan.mount_plan.written)
        # A layer that is a volume with a capacity is measured against that instead.
        if not any(volume.folder == plan.layer and volume.capacity for volume in plan.volumes):
            folders.insert(0, str(plan.layer))
        self.disk.include(folders, {synced.source for synced in plan.box.synced}, plan.limits_of_disks)
        self._setuid.include(plan)
        self._autorun_files.include(plan)

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        connection = box.connection
        plan = box.plan
        mounts = box.protected_mounts
        await to_thread_uncancellable(self._include, plan)
        self._watched = _WatchedBox(connection, plan, mounts)
        loop = asyncio.get_running_loop()
        masked = plan.mount_plan.masked
        # With a synced workspace there is no need to guess, because the sync says which files the guest wrote.
        masked.is_code_running = (lambda: False) if plan.box.synced else self._is_code_running
        masked.on_note = lambda text: loop.call_soon_threadsafe(self._report, text)
        for note in masked.notes:
            self._report(note)
        connection.tasks.spawn(self._watch_protected_files(self._watched)).add_done_callback(lambda _: mounts.close())
        connection.tasks.spawn(self._watch_disk(self._watched))
        for volume in plan.volumes:
            if volume.writable and volume.capacity:
                connection.tasks.spawn(self._watch_volume(self._watched, volume, volume.capacity))
        yield

    async def reconfigured(self, box: RunningBox) -> None:
        """Follow the new plan's limits, and its workspace if that has moved."""
        watched = self._watched
        assert watched
        plan = box.plan
        async with self._protection_lock:
            if plan.workspace.path != watched.plan.workspace.path:
                self._autorun_files.follow_move(plan.mount_plan.relocate)
                watched.mounts.follow_move(plan)
                self._include(plan)
            elif plan.limits_of_disks != watched.plan.limits_of_disks:
                self._include(plan)
            watched.plan = plan
        self._protection_changed.set()

    async def before_destroy(self) -> None:
        await self.measure_disk(0.05)

    async def before_use(self, box: RunningBox) -> None:
        await self.restore_protection()

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        box.connection.activity.mark_active()

    def during_call(self, operation: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._writing() if operation in _WRITING_OPERATIONS else contextlib.nullcontext()

    def _needs_protection(self, watched: _WatchedBox) -> bool:
        mounts = watched.mounts
        return watched.connection.alive and (
            self._protection_lock.locked() or mounts.any_replaced() or not mounts.are_credentials_current()
        )

    async def restore_protection(self) -> None:
        """Protect each file that the host has replaced or added. If that is not possible, end the box."""
        turn = self._relay.execution
        await self._protect()
        self._checked_cell = turn

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        """Count the credential files that appear during the block as the sandbox's own work."""
        await self._protect()
        self._writers += 1
        try:
            yield
            await self._protect()
        finally:
            self._writers -= 1

    def _is_code_running(self) -> bool:
        return bool(self._writers or (self._checked_cell and self._checked_cell is self._relay.execution))

    async def _protect(self) -> None:
        watched = self._watched
        if not (watched and self._needs_protection(watched)):
            return
        async with self._protection_lock:
            try:
                await to_thread_uncancellable(watched.mounts.follow_credentials)
            except SandboxError as error:
                watched.connection.end(f"its credential files could not be hidden ({error.message})")
                return
            for attempts_left in reversed(range(_PROTECT_ATTEMPTS)):
                if not await self._protect_replaced(watched, may_retry=attempts_left > 0):
                    break
            self._protection_changed.set()

    async def _protect_replaced(self, watched: _WatchedBox, may_retry: bool) -> bool:
        """Mount over each protected file that is new or was replaced. Return True if one changed again meanwhile."""
        must_retry = False
        box = watched.connection.box
        for path, overmounts in watched.mounts.take_replaced().items():
            is_mounted = await to_thread_uncancellable(box.overmount, overmounts) if overmounts else False
            log.debug("The protected path %r changed on the host. Mounted again: %s", path, is_mounted)
            is_credential_file = watched.mounts.is_credential_file(path)
            if is_mounted and not is_credential_file:
                self._report(f"{path} was replaced, and is protected again. Code that was running could reach it.")
            elif is_mounted:
                if self._is_code_running():
                    self._report(f"{path} was written while code ran, which could read it. Its keys are hidden now.")
            elif may_retry and watched.mounts.has_changed_again(path):
                must_retry = True
            elif is_credential_file:
                watched.connection.end(printable(f"{path} was written, and only a new box can hide its keys"))
            else:
                watched.connection.end(printable(f"{path} was replaced, and only a new box can protect it again"))
        return must_retry

    async def measure_disk(self, patience: float) -> None:
        """Bring `disk.used` up to date, unless that would take more than `patience` seconds."""
        watched = self._watched
        disk = self.disk
        requested = time.monotonic()
        if not watched or disk.took >= patience:
            return
        disk.look_soon()
        deadline = requested + patience
        while watched.connection.alive and disk.walked < requested and max(disk.rested, time.monotonic()) < deadline:
            if self._requested_check is None or self._requested_check.done():
                self._requested_check = watched.connection.tasks.spawn(self._check_when_rested(watched))
            check = self._requested_check
            await asyncio.wait([check], timeout=deadline - time.monotonic())
            if check.done() and (check.cancelled() or check.exception()):
                return  # its task set has the error, and another check would only fail again

    async def _check_when_rested(self, watched: _WatchedBox) -> None:
        await asyncio.sleep(self.disk.rested - time.monotonic())
        await self._check_disk(watched, hurry=False)

    async def after_destroy(self) -> None:
        """Check the folders that the guest could write for the last time."""
        if not self._watched:
            return
        self._report_setuid(await to_thread_uncancellable(self._setuid.clear_all))
        await self._report_autorun_files(is_quick=False)
        with contextlib.suppress(SandboxError):  # to record where the guest has moved any credential file
            await to_thread_uncancellable(self._watched.plan.mount_plan.masked.refresh)

    def _report_setuid(self, cleared: list[str]) -> None:
        if cleared:
            self._report(f"Setuid and setgid were cleared on {some_of(cleared)}: a sandbox may not leave such files.")

    async def _watch_protected_files(self, watched: _WatchedBox) -> None:
        while True:
            await POLLER.wait(watched.mounts.watches(), self._protection_changed)
            if await asyncio.to_thread(watched.mounts.any_replaced):
                watched.connection.activity.mark_active()
                await self.restore_protection()

    async def _watch_disk(self, watched: _WatchedBox) -> None:
        while True:
            await self._pause(watched, self.disk, watched.plan.disk, self._autorun_files.last_search)
            await self._protect()
            await self._check_disk(watched, hurry=False)
            if self._autorun_files.are_due():
                await self._report_autorun_files(is_quick=False)

    async def _pause(self, watched: _WatchedBox, meter: DiskMeter, limit: int, last_search: float = math.inf) -> None:
        """Wait for the next check. An idle box waits longer, unless its disk is the engine's, which has no alarm."""
        await asyncio.sleep(_INTERVAL)
        if not watched.plan.box.synced:
            await watched.connection.activity.wait_for_activity(
                min(meter.walked, last_search), "monitor", _IDLE_INTERVAL, meter.alarms(limit)
            )

    async def after_cell(self, cell: CellSummary) -> None:
        watched = self._watched
        if watched:
            watched.connection.activity.mark_active()
        self._writers += 1  # the cell's turn may be over already
        try:
            await self._protect()
        finally:
            self._writers -= 1
        is_notable = cell.seconds > _QUICK_CELL or cell.failed
        if watched and is_notable:
            await self._check_counters(watched, cell)
            # The cell does not wait for a long walk, which reports its own result.
            if not self._disk_lock.locked() or self.disk.took < _INTERVAL:
                await asyncio.wait([watched.connection.tasks.spawn(self._check_disk(watched, hurry=True))], timeout=1)
        if watched and cell.met_read_only and watched.plan.mount_plan.protected:
            self._notices.show(
                "Files that the host runs, such as .git, are read-only here. `%sandbox status` lists them, "
                "and `unprotect` in sandbox.toml makes one writable."
            )
        if is_notable or self._autorun_files.are_likely():
            await self._report_autorun_files(is_quick=True)

    async def _check_counters(self, watched: _WatchedBox, cell: CellSummary) -> None:
        """Tell the user if the memory limit or the process limit was reached during a cell."""
        counters = await watched.connection.counters()
        limits = watched.connection.limits
        if watched.connection.claim_new_kills(counters.memory_kills or 0):
            self._notices.show(
                f"The sandbox ran out of memory and lost a process: its limit is {format_size(limits.memory)}. "
                "To raise it, set `memory` in sandbox.toml and restart the kernel."
            )
        refusals = counters.process_refusals
        ran_out = cell.could_not_fork if refusals is None else refusals > watched.process_refusals
        if ran_out:
            watched.process_refusals = refusals or 0
            if refusals is None:  # where the engine counts refusals, telemetry records them
                self._record("limit-exceeded", limit="processes", value=limits.processes)
            self._notices.show(
                f"The sandbox ran out of processes: its limit is {limits.processes}, threads included. "
                "To raise it, set `processes` in sandbox.toml and restart the kernel."
            )

    async def _check_disk(self, watched: _WatchedBox, hurry: bool) -> None:
        """Enforce the disk limit: interrupt the cell, which keeps its variables. If writing goes on, end the box."""
        limit = watched.plan.disk
        skipped = set(watched.plan.mount_plan.protected)
        connection = watched.connection
        # The lock is held to the end. Otherwise another check could count the bytes that were written before the
        # interrupt took effect, and end the box.
        async with self._disk_lock:
            is_over = await to_thread_uncancellable(self.disk.is_over, limit, skipped, connection.box, hurry)
            watched.warned_of_disk &= self.disk.is_full
            if not self.disk.is_full:
                self._withdraw_full(None)
            if self.disk.setuid_files:
                self._report_setuid(await to_thread_uncancellable(self._setuid.clear, self.disk.setuid_files))
            if not is_over:
                return
            if watched.warned_after_cell and not hurry:
                watched.warned_of_disk = False
            figures = self.disk.figures
            log.debug("The disk limit was reached: %r. Warned before: %s", figures, watched.warned_of_disk)
            self._record(
                "limit-exceeded", limit="disk", value=limit, used=self.disk.used, stopped=watched.warned_of_disk
            )
            if watched.warned_of_disk:
                connection.end(f"it went on writing after it ran out of disk ({figures})")
                return
            watched.warned_of_disk = True
            watched.warned_after_cell = hurry
            self._report_full(
                None, f"The sandbox ran out of disk: {figures}. Delete some files, or raise it and restart the kernel."
            )
            if not hurry:
                await self._interrupt()
            await self._measure_remote()
            await to_thread_uncancellable(self.disk.is_over, limit, skipped, connection.box, True)

    async def _watch_volume(self, watched: _WatchedBox, volume: AttachedVolume, capacity: int) -> None:
        """Enforce a volume's capacity in the same two steps as the disk limit."""
        connection = watched.connection
        has_warned = False
        meter = DiskMeter(counts_all=True)
        meter.include([str(volume.folder)])
        while True:
            await self._pause(watched, meter, capacity)
            is_over = await to_thread_uncancellable(meter.is_over, capacity, (), connection.box, False)
            if meter.used < capacity:
                has_warned = False
                self._withdraw_full(volume.name)
            if not is_over:
                continue
            figures = f"it holds {format_size(meter.used)}, and its capacity is {format_size(capacity)}"
            self._record("limit-exceeded", limit="volume", value=capacity, used=meter.used, stopped=has_warned)
            if has_warned:
                connection.end(f"it went on writing the volume {volume.name} when that was full ({figures})")
                return
            has_warned = True
            self._report_full(volume.name, f"The volume {volume.name} is full: {figures}. Delete some of its files.")
            if await self._interrupt():
                await to_thread_uncancellable(meter.is_over, capacity, (), connection.box, True)

    def _report_full(self, volume: str | None, text: str) -> None:
        self._withdraw_full(volume)
        self._full_notices[volume] = text
        self._notices.show(text, FULL_DISKS, keep=True)

    def _withdraw_full(self, volume: str | None) -> None:
        if text := self._full_notices.pop(volume, None):
            self._notices.withdraw(text)

    async def _interrupt(self) -> bool:
        """Interrupt the running cell, and give it a moment to stop. Return False if no cell was running."""
        if not (self._relay.kernel and self._relay.is_busy):
            return False
        await self._relay.kernel.signal(signal.SIGINT)
        await asyncio.sleep(_INTERVAL)
        return True

    async def _report_autorun_files(self, is_quick: bool) -> None:
        async with self._search_lock:
            new = await to_thread_uncancellable(self._autorun_files.take, is_quick)
        if new:
            notice = (
                f"New while the sandbox ran: {some_of(new)}. The host runs such files unasked, so check them. "
                "They are read-only from the next start, unless `unprotect` in sandbox.toml lists them."
            )
            if any(path.endswith("/.git") for path in new):
                notice += _ABOUT_CLONES
            self._report(notice)

    def _report(self, text: str) -> None:
        self._notices.show(text, keep=True)
