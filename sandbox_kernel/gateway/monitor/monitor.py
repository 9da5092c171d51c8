"""The rounds: four times a second while a box runs code, and before and after each cell."""

import asyncio
import contextlib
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
from ..sandbox.sandbox import Sandbox
from .disk import DiskMeter
from .unsafe_files import AutorunFileDetector, SetuidFiles

_INTERVAL = 0.25
_QUIET_SPACING = 5.0
"""Between two rounds of boxes that seem to have done nothing. They take turns."""
_COVER_ATTEMPTS = 5
_QUICK_CELL = 0.05
"""One that is quicker, and shows no sign of trouble, is not worth the cost of looking. The next round does that."""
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
_CLONES = " But a .git that the sandbox's `git clone` operation made stays writable until this sandbox ends."


@dataclass
class _Watched:
    connection: AgentConnection
    plan: Plan
    covers: ProtectedMounts
    process_refusals: int = 0
    warned_of_disk: bool = False
    warned_after_cell: bool = False
    """Whether that warning came only once the cell had ended, so that nothing has been interrupted yet."""


class BoxMonitor(Feature):
    """Keeps one sandbox's protected files protected, and its disk use within the limit."""

    def __init__(self, sandbox: Sandbox, disk: DiskMeter, measure_remote: Callable[[], Awaitable[None]]) -> None:
        """`measure_remote` brings `disk` up to date with what a box has written on another machine."""
        self.disk = disk
        self._measure_remote = measure_remote
        self._record = sandbox.record
        self._notices = sandbox.notices
        self._relay = sandbox.relay
        self._hooks = AutorunFileDetector()
        self._setuid = SetuidFiles()
        self._watched: _Watched | None = None
        self._checked_turn: Execution | None = None
        """The cell that was running when the credential files were last checked."""
        self._writers = 0
        self._covered_more = asyncio.Event()
        self._asked: asyncio.Task[None] | None = None
        self._covering, self._measuring, self._finding = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    def _include(self, plan: Plan) -> None:
        is_apart = any(volume.folder == plan.layer and volume.capacity for volume in plan.volumes)
        folders = [*([] if is_apart else [str(plan.layer)]), *plan.mount_plan.written]
        self.disk.include(folders, {synced.source for synced in plan.box.synced}, plan.limits_of_disks)
        self._setuid.include(plan)
        self._hooks.include(plan)

    @contextlib.asynccontextmanager
    async def attached(self, box: RunningBox, progress: Progress) -> AsyncIterator[None]:
        connection, plan, covers = box.connection, box.plan, box.protected_mounts
        await to_thread_uncancellable(self._include, plan)
        self._watched = _Watched(connection, plan, covers)
        loop, masked = asyncio.get_running_loop(), plan.mount_plan.masked
        masked.is_code_running = (lambda: False) if plan.box.synced else self._is_code_running  # a sync knows better
        masked.on_note = lambda text: loop.call_soon_threadsafe(self._report, text)
        for note in masked.notes:
            self._report(note)
        connection.tasks.spawn(self._guard(self._watched)).add_done_callback(lambda _: covers.close())
        connection.tasks.spawn(self._measure(self._watched))
        for volume in plan.volumes:
            if volume.writable and volume.capacity:
                connection.tasks.spawn(self._mind_capacity(self._watched, volume, volume.capacity))
        yield

    async def reconfigured(self, box: RunningBox) -> None:
        """Follow the new plan's limits, and its workspace if that has moved."""
        watched = self._watched
        assert watched
        plan = box.plan
        async with self._covering:
            if plan.workspace.path != watched.plan.workspace.path:
                self._hooks.follow_move(plan.mount_plan.relocate)
                watched.covers.follow_move(plan)
                self._include(plan)
            elif plan.limits_of_disks != watched.plan.limits_of_disks:
                self._include(plan)
            watched.plan = plan
        self._covered_more.set()

    async def before_destroy(self) -> None:
        await self.measure_disk(0.05)

    async def before_use(self, box: RunningBox) -> None:
        await self.restore_protection()

    async def before_run(self, box: RunningBox, cell: Execution | None) -> None:
        box.connection.activity.mark_active()

    def during_call(self, operation: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._writing() if operation in _WRITING_OPERATIONS else contextlib.nullcontext()

    @property
    def needs_covering(self) -> bool:
        watched = self._watched
        if not (watched and watched.connection.alive):
            return False
        return self._covering.locked() or watched.covers.any_replaced() or not watched.covers.are_credentials_current()

    async def restore_protection(self) -> None:
        """Returns once whatever the host has replaced or added is covered, or the box has been told to stop."""
        turn = self._relay.turn
        await self._cover()
        self._checked_turn = turn

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        """Take the credential files that appear during the block for the sandbox's own work."""
        await self._cover()
        self._writers += 1
        try:
            yield
            await self._cover()
        finally:
            self._writers -= 1

    def _is_code_running(self) -> bool:
        return bool(self._writers or (self._checked_turn and self._checked_turn is self._relay.turn))

    async def _cover(self) -> None:
        if not ((watched := self._watched) and self.needs_covering):
            return
        async with self._covering:
            try:
                await to_thread_uncancellable(watched.covers.follow_credentials)
            except SandboxError as error:
                watched.connection.end(f"its credential files could not be hidden ({error.message})")
                return
            for attempts_left in reversed(range(_COVER_ATTEMPTS)):
                if not await self._cover_replaced(watched, may_retry=attempts_left > 0):
                    break
            self._covered_more.set()

    async def _cover_replaced(self, watched: _Watched, may_retry: bool) -> bool:
        """Cover each file that is new or was replaced. Return True if one changed again meanwhile."""
        must_retry = False
        for path, covers in watched.covers.take_replaced().items():
            is_covered = await to_thread_uncancellable(watched.connection.box.overmount, covers) if covers else False
            is_credential_file = watched.covers.is_credential_file(path)
            if is_covered and not is_credential_file:
                self._report(f"{path} was replaced, and is protected again. Code that was running could reach it.")
            elif is_covered:
                if self._is_code_running():
                    self._report(f"{path} was written while code ran, which could read it. Its keys are hidden now.")
            elif may_retry and watched.covers.has_changed_again(path):
                must_retry = True
            elif is_credential_file:
                watched.connection.end(printable(f"{path} was written, and only a new box can hide its keys"))
            else:
                watched.connection.end(printable(f"{path} was replaced, and only a new box can protect it again"))
        return must_retry

    async def measure_disk(self, patience: float) -> None:
        """Bring `disk.used` up to date. A long walk is not waited for."""
        watched, disk, asked = self._watched, self.disk, time.monotonic()
        if not watched or disk.took >= patience:
            return
        disk.look_soon()
        deadline = asked + patience
        while watched.connection.alive and disk.walked < asked and max(disk.rested, time.monotonic()) < deadline:
            if self._asked is None or self._asked.done():
                self._asked = watched.connection.tasks.spawn(self._check_when_rested(watched))
            await asyncio.wait([self._asked], timeout=deadline - time.monotonic())

    async def _check_when_rested(self, watched: _Watched) -> None:
        await asyncio.sleep(self.disk.rested - time.monotonic())
        await self._check_disk(watched, hurry=False)

    async def after_destroy(self) -> None:
        """Take a last look at the folders that the guest could write."""
        if not self._watched:
            return
        self._report_setuid(await to_thread_uncancellable(self._setuid.clear_all))
        await self._find_hooks(is_quick=False)
        with contextlib.suppress(SandboxError):  # it remembers where the guest has moved any credential file
            await to_thread_uncancellable(self._watched.plan.mount_plan.masked.refresh)

    def _report_setuid(self, cleared: list[str]) -> None:
        if cleared:
            self._report(f"Setuid and setgid were cleared on {some_of(cleared)}: a sandbox may not leave such files.")

    async def _guard(self, watched: _Watched) -> None:
        while True:
            await POLLER.wait(watched.covers.alarms(), self._covered_more)
            if await asyncio.to_thread(watched.covers.any_replaced):
                watched.connection.activity.mark_active()
                await self.restore_protection()

    async def _measure(self, watched: _Watched) -> None:
        while True:
            await self._pause(watched, self.disk, watched.plan.disk, self._hooks.looked)
            await self._cover()
            await self._check_disk(watched, hurry=False)
            if self._hooks.are_due():
                await self._find_hooks(is_quick=False)

    async def _pause(self, watched: _Watched, meter: DiskMeter, limit: int, looked: float = math.inf) -> None:
        """No alarm tells of a disk that is the engine's."""
        await asyncio.sleep(_INTERVAL)
        if not watched.plan.box.synced:
            await watched.connection.activity.rest(
                min(meter.walked, looked), "patrol", _QUIET_SPACING, meter.alarms(limit)
            )

    async def after_cell(self, cell: CellSummary) -> None:
        watched = self._watched
        if watched:
            watched.connection.activity.mark_active()
        self._writers += 1  # the cell's turn may be over already
        try:
            await self._cover()
        finally:
            self._writers -= 1
        is_notable = cell.seconds > _QUICK_CELL or cell.failed
        if watched and is_notable:
            await self._check_counters(watched, cell)
            # A long walk is not waited for. It says what it finds by itself.
            if not self._measuring.locked() or self.disk.took < _INTERVAL:
                await asyncio.wait([watched.connection.tasks.spawn(self._check_disk(watched, hurry=True))], timeout=1)
        if watched and cell.met_read_only and watched.plan.mount_plan.protected:
            self._notices.show(
                "Files that the host runs, such as .git, are read-only here. `%sandbox status` lists them, "
                "and `unprotect` in sandbox.toml makes one writable."
            )
        if is_notable or self._hooks.are_likely():
            await self._find_hooks(is_quick=True)

    async def _check_counters(self, watched: _Watched, cell: CellSummary) -> None:
        counters, limits = await watched.connection.counters(), watched.connection.limits
        if watched.connection.are_new_kills(counters.memory_kills or 0):
            self._notices.show(
                f"The sandbox ran out of memory and lost a process: its limit is {format_size(limits.memory)}. "
                "To raise it, set `memory` in sandbox.toml and restart the kernel."
            )
        refusals = counters.process_refusals
        if cell.could_not_fork if refusals is None else refusals > watched.process_refusals:
            watched.process_refusals = refusals or 0
            if refusals is None:  # those that are counted are recorded by their count
                self._record("limit-exceeded", limit="processes", value=limits.processes)
            self._notices.show(
                f"The sandbox ran out of processes: its limit is {limits.processes}, threads included. "
                "To raise it, set `processes` in sandbox.toml and restart the kernel."
            )

    async def _check_disk(self, watched: _Watched, hurry: bool) -> None:
        """First the cell is interrupted, which keeps the variables. If the writing goes on, the box ends."""
        limit, skipped, connection = watched.plan.disk, set(watched.plan.mount_plan.protected), watched.connection
        # Held to the end: a check in between would take what is about to be forgiven for more writing.
        async with self._measuring:
            is_over = await to_thread_uncancellable(self.disk.is_over, limit, skipped, connection.box, hurry)
            watched.warned_of_disk &= self.disk.is_full
            if self.disk.setuid_files:
                self._report_setuid(await to_thread_uncancellable(self._setuid.clear, self.disk.setuid_files))
            if not is_over:
                return
            if watched.warned_after_cell and not hurry:
                watched.warned_of_disk = False
            figures = self.disk.figures
            self._record(
                "limit-exceeded", limit="disk", value=limit, used=self.disk.used, stopped=watched.warned_of_disk
            )
            if watched.warned_of_disk:
                connection.end(f"it went on writing after it ran out of disk ({figures})")
                return
            watched.warned_of_disk = True
            watched.warned_after_cell = hurry
            self._report(
                f"The sandbox ran out of disk: {figures}. Delete some files, or raise it and restart the kernel."
            )
            if not hurry:
                await self._interrupt()
            await self._measure_remote()
            await to_thread_uncancellable(self.disk.is_over, limit, skipped, connection.box, True)

    async def _mind_capacity(self, watched: _Watched, volume: AttachedVolume, capacity: int) -> None:
        """As for the disk: a warning and an interrupt, and then the box's end."""
        connection, meter, has_warned = watched.connection, DiskMeter(counts_all=True), False
        meter.include([str(volume.folder)])
        while True:
            await self._pause(watched, meter, capacity)
            is_over = await to_thread_uncancellable(meter.is_over, capacity, (), connection.box, False)
            has_warned &= meter.used >= capacity
            if not is_over:
                continue
            figures = f"it holds {format_size(meter.used)}, and its capacity is {format_size(capacity)}"
            self._record("limit-exceeded", limit="volume", value=capacity, used=meter.used, stopped=has_warned)
            if has_warned:
                connection.end(f"it went on writing the volume {volume.name} when that was full ({figures})")
                return
            has_warned = True
            self._report(f"The volume {volume.name} is full: {figures}. Delete some of its files.")
            if await self._interrupt():
                await to_thread_uncancellable(meter.is_over, capacity, (), connection.box, True)

    async def _interrupt(self) -> bool:
        """Whether there was a cell to stop. What is written while that takes effect is to be forgiven."""
        if not (self._relay.kernel and self._relay.is_busy):
            return False
        await self._relay.kernel.signal(signal.SIGINT)
        await asyncio.sleep(_INTERVAL)
        return True

    async def _find_hooks(self, is_quick: bool) -> None:
        async with self._finding:
            new = await to_thread_uncancellable(self._hooks.take, is_quick)
        if new:
            self._report(
                f"New while the sandbox ran: {some_of(new)}. The host runs such files unasked, so check them. "
                "They are read-only from the next start, unless `unprotect` in sandbox.toml lists them."
                + _CLONES
                * any(path.endswith("/.git") for path in new)
            )

    def _report(self, text: str) -> None:
        self._notices.show(text, keep=True)
