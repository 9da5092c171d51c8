"""A sandbox: an identity, a policy and a layer, which outlive the boxes that run them.

starting -> running <-> stopped        a lost box is started again on the next use
     any -> destroyed
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from ... import engines
from ...aio import Interrupted, run_until, to_thread_uncancellable
from ...api.messages import Caller
from ...engines import Progress
from ...errors import SandboxError, destroyed, still_starting
from ...planning import Plan, PreviousPlan
from ...policy.access import Target
from ...store.net_log import NetLog
from ...wire.aio import Channel
from ..box.boot import Start, Started
from ..box.connection import AgentConnection
from ..box.exits import DESTROYED, ExitReason
from ..box.layers import Layer, LayerStore
from ..commands.history import RunHistory
from ..files.mirror import FolderMirror
from ..heap import HeapTrimmer
from ..kernels.code_kernels import CodeKernels
from ..kernels.notebook import NotebookKernel
from ..lifecycle import restart
from ..lifecycle.moves import MoveFollower
from ..monitor.monitor import BoxMonitor
from ..network.network import Network
from ..pool.budget import WarmBudget
from ..pool.kernel_slot import WarmKernelSlot
from ..pool.warm_box import WarmBox
from ..ports.port_forwards import PortForwards
from ..relay import CellSummary, Relay
from ..snapshots.checkpoints import Checkpoints
from ..snapshots.kept_layer import RemoteLayerKeeper
from ..telemetry.telemetry import Telemetry
from ..workspace_sync.scheduler import WorkspaceSync
from .idle_timer import IdleTimer
from .planner import Planner

T = TypeVar("T")

State = Literal["starting", "running", "stopped", "destroyed"]


@dataclass(frozen=True)
class Identity:
    id: str
    name: str
    owner: str
    kernel_id: str | None
    gateway: str
    title: str = ""
    agent: str | None = None
    """The one that created it."""


@dataclass(frozen=True)
class Services:
    """The gateway's, which all its sandboxes use."""

    serve_guest: Callable[["Sandbox", Channel, str], Awaitable[None]]
    engines: engines.EngineRegistry
    agent: bytes
    net_log: NetLog
    insight: Telemetry
    room: WarmBudget
    garbage: HeapTrimmer


class Sandbox:
    def __init__(
        self,
        identity: Identity,
        folder: Path,
        caller: Caller,
        planner: Planner,
        storage: LayerStore,
        services: Services,
    ) -> None:
        self.identity = identity
        self.folder = folder
        """For its sockets and generated files, on the host."""
        self.plan: Plan | None = None
        self.link: AgentConnection | None = None
        self.python = ""
        self.relay = Relay(folder)
        self.patrol = BoxMonitor(self.relay, self.record)
        self.twoway = WorkspaceSync(self.patrol, services.engines)
        self.network = Network((identity.id, identity.name, identity.kernel_id), self.relay, services.net_log)
        self.relay.before_cell, self.relay.after_cell = self._before_cell, self._after_cell
        self.relay.on_executed = functools.partial(self.record, "executed", by="user")
        self.relay.on_cut = functools.partial(self.record, "limit-exceeded", limit="output")
        self.network.witness.record = self.record
        self.exposures = PortForwards(identity.name, self.network.inlet, self.touch)
        self.reading = asyncio.Lock()
        """Long reads go one at a time, or a guest's would take all the gateway's threads."""
        self.standby = WarmKernelSlot(self, services.room)
        self._spare: WarmBox | None = None
        self.runs, self.interpreters = RunHistory(), CodeKernels(lambda: self.layer.resume(0), self.standby.take)
        self.interpreters.on_end = functools.partial(self.record_kernel_end, kernel="own")
        self.notebook: NotebookKernel | None = None
        self.storage, self.checkpoints = storage, Checkpoints(self)
        self.carrier = RemoteLayerKeeper(storage, self.patrol.report)
        self.moves = MoveFollower(self)
        self.relay.is_box_current = self.moves.is_box_current
        self.saving = asyncio.Lock()
        """Held while the layer is read, or replaced. Take it before `changing`."""
        self.giving_way = asyncio.Event()
        """Set while the user waits for that, so that no save of a guest's can keep a reset out."""
        self.is_change_pending = False
        self.syncs: dict[str, FolderMirror] = {}
        """By their targets."""
        self.shared_with: set[str] = set()
        self.is_set_up = False
        """Whether its creation is over, with the checks that an agent's must pass."""
        self.guest_calls = 0
        self.created = time.time()
        self.activity = IdleTimer()
        self.ending: ExitReason | None = None
        """Why it is being removed, and what goes with it."""
        self.expires: float | None = None
        self.kernel_lifetime: float | None = None
        """The setting that `expires` comes from, if it does."""
        self.caller = caller
        self.planner = planner
        self.services = services
        self._boxes = itertools.count(1)
        self.changing = asyncio.Lock()
        self._destroyed = asyncio.Event()

    @property
    def state(self) -> State:
        if self._destroyed.is_set():
            return "destroyed"
        if self.link is None:
            return "starting"
        return "running" if self.link.alive else "stopped"

    @property
    def planned(self) -> Plan:
        if self.plan is None:
            raise still_starting()
        return self.plan

    @property
    def layer(self) -> Layer:
        assert self.storage.layer
        return self.storage.layer

    @property
    def target(self) -> Target:
        agents = frozenset({*self.shared_with, *filter(None, [self.identity.agent])})
        return Target(self.identity.owner, self.identity.id, agents)

    def inherit(self, spare: WarmBox) -> None:
        """Its first box, if that turns out to fit the plan."""
        self._spare, self.network.gate.authority = spare, spare.authority
        self.network.gate.vault.reserve(spare.placeholders)
        self.twoway.prepare(spare.plan, spare.site)

    def touch(self) -> None:
        self.activity.touch()

    def record(self, kind: str, **details: object) -> None:
        self.services.insight.record(self, kind, details)
        if kind in ("executed", "command-run", "packages-installed", "restored", "reset"):
            self.standby.review_soon()
            self.carrier.save_soon()

    def record_kernel_end(self, ending: ExitReason, kernel: Literal["own", "notebook"]) -> None:
        self.record("kernel-ended", kernel=kernel, cause=ending.cause, message=ending.message)

    async def running(self, progress: Progress, caller: Caller | None = None) -> tuple[AgentConnection, Plan]:
        """The running box, started if need be. With `caller`, the settings are read again first."""
        if caller is None:
            await self.moves.catch_up()
        link, plan = self.link, self.plan
        is_steady = not (caller or self.changing.locked() or self._destroyed.is_set() or self.patrol.needs_covering)
        if is_steady and link and link.alive and plan:
            self.touch()
        else:
            link, plan = await self.unless_destroyed(self._ensure_box(progress, caller))
        await self.twoway.before_use()
        return link, plan

    async def unless_destroyed(self, work: Awaitable[T]) -> T:
        try:
            return await run_until(work, self._destroyed.wait())
        except Interrupted:
            raise destroyed() from None

    async def end(self) -> None:
        self._destroyed.set()
        await asyncio.gather(*(sync.stop() for sync in self.syncs.values()))
        await self.exposures.end()
        await self.moves.close()
        async with self.changing:
            self.standby.drop()
            if self._spare:
                await self._spare.stop()
            if self.link:
                await self.patrol.measure_disk(0.05)
                await self._stop_box(self.link, self.plan)
                await self.patrol.last_look()
            await self.twoway.release()
            if self.plan:
                self.plan.close()
        await self.network.keep_record()
        if self.link:
            ending = self.ending or DESTROYED
            self.record("deleted", cause=ending.cause, message=ending.message, hint=ending.hint)
        await self.services.insight.finish(self)
        await self.relay.close()
        self.patrol.notes += await self.planner.finish()

    async def _before_cell(self) -> None:
        await self.patrol.restore_protection()
        await self.twoway.sync()
        await self.network.before_use()
        if (turn := self.relay.turn) and not (turn.is_aside or turn.is_silent or turn.is_undo):
            await self.checkpoints.take(turn)

    async def _after_cell(self, cell: CellSummary) -> None:
        self.services.garbage.trim_soon()
        await self.twoway.sync()
        await self.patrol.after_cell(cell)

    async def _stop_box(self, link: AgentConnection, last: Plan | None) -> None:
        """`last` is its plan, if no more boxes will have that. One that was lost may have left work to fetch."""
        await self.twoway.before_stop()
        await self.carrier.before_stop()
        was_lost = not link.alive
        await link.stop()
        if was_lost and self.twoway.is_behind and last:
            with contextlib.suppress(SandboxError):
                link = await self._boot(last, lambda _: None)
                await self.twoway.before_stop()
                await link.stop()

    async def _ensure_box(self, progress: Progress, caller: Caller | None) -> tuple[AgentConnection, Plan]:
        async with self.changing:
            if self._destroyed.is_set():
                raise asyncio.CancelledError
            self.touch()
            await self.patrol.restore_protection()
            if self.link and self.link.alive and self.plan and caller is None:
                return self.link, self.plan
            self.caller = caller or self.caller
            if caller and self.moves.next_folder:
                self.planner.work_in(self.moves.next_folder)
                self.moves.next_folder = None
            earlier, layer = self.plan, self.storage.layer
            plan = await self.plan_box()
            losses = None
            if (link := self.link) and link.alive and earlier and earlier.box != plan.box:
                plan = await restart.spare_the_box(self, link, earlier, plan)
                losses = await restart.describe_losses(self, link, earlier) if earlier.box != plan.box else None
            link = await self._serve_plan(plan, progress)
            if losses:
                self.relay.notify(losses)
            if earlier:
                self._tell_of_changes(earlier, plan, layer)
                if earlier.volumes or layer is not self.layer:
                    await to_thread_uncancellable(self.storage.detach_others, plan.volumes)
            return link, plan

    async def plan_box(self, layer: Layer | None = None, moved_to: str | None = None) -> Plan:
        """Plan a box for the settings as they now stand, or for the last that worked. Close the plan after use."""
        past = PreviousPlan(self.plan, self.network.rules.settings, moved_to) if self.plan else None
        return await self.planner.plan(self.caller, past, self.storage, layer)

    async def follow_workspace(self, location: str) -> bool:
        """Give the running box a plan for its moved workspace. Return False if it fits none. Hold `changing`."""
        earlier, link = self.planned, self.link
        plan = await self.plan_box(self.layer, location)
        if not link or plan.box.without_host_paths() != earlier.box.without_host_paths():
            plan.close()
            return False
        await self._take_plan(plan)
        await self.patrol.follow_move(plan)
        self.moves.expect(plan)
        await self.network.deliver()
        return True

    async def _serve_plan(self, plan: Plan, progress: Progress) -> AgentConnection:
        """Have a box run that fits the plan: the one that there is, or a new one."""
        earlier, link = self.plan, self.link
        is_same_box = earlier is not None and earlier.box == plan.box
        if link and link.alive and is_same_box:
            await self._take_plan(plan)
            self.moves.expect(plan)
            await self.network.deliver()
            return link
        # An overlay can be mounted only once, and an engine's own volumes may serve one box at a time.
        if link and link.alive and earlier and self.layer.is_whole and not plan.box.spec.volumes:
            return await self._start_beside(earlier, plan, progress)
        await self._take_plan(plan)
        if link:
            await self._stop_box(link, None if is_same_box else earlier)
        await self.services.insight.admit(self, plan)
        spare, self._spare = self._spare, None
        link = self.link = await self._boot(plan, progress, spare)
        self.services.insight.watch(self, link)
        spare = spare if spare and spare.started.link is link else None
        if spare and spare.kernel:
            self.standby.inherit(spare.kernel, link, plan)
        await self.network.attach(link, spare.delivery if spare else None)
        return link

    async def _start_beside(self, earlier: Plan, plan: Plan, progress: Progress) -> AgentConnection:
        """Start the new box before the old one ends, so that a failure leaves the old one's jobs and /tmp alone."""
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(plan.close)
            await self.services.insight.admit(self, plan)
            started = await self.start_box(plan, self.layer, progress, lambda: None)
            undo.push_async_callback(started.link.stop)
            if self.link:
                await self._stop_box(self.link, None)  # the new rules and secrets are not for its processes
            await self.network.adopt(plan)
            undo.pop_all()
        await self.take_box(started, plan, progress)
        return started.link

    async def _take_plan(self, plan: Plan) -> None:
        try:
            await self.network.adopt(plan)
        except BaseException:
            plan.close()
            raise
        if self.plan:
            self.plan.close()
        self.plan = plan

    def _tell_of_changes(self, earlier: Plan, plan: Plan, layer: Layer | None) -> None:
        """Say what a restart has changed that the user may not expect. `layer` is the one that it had before."""
        for notice in plan.notices:
            if notice not in earlier.notices:
                self.relay.notify(notice)
        if self.storage.is_outdated:
            self.patrol.report(
                "Keeping packages, and a volume at /sandbox, begin when a sandbox is created. Shut the kernel down "
                "and start it again for that change to hold. A snapshot can carry over what is installed now."
            )
        if layer and layer.is_kept and layer is not self.layer:
            self.patrol.report(
                f"The packages and home folder that this kernel had stay with {earlier.workspace.path}. "
                f"It now has those of {plan.workspace.path}."
                if self.layer.is_kept
                else "From now on, what this kernel installs or saves in its home folder ends with it."
            )

    async def _boot(self, plan: Plan, progress: Progress, spare: WarmBox | None = None) -> AgentConnection:
        on_ready = functools.partial(self.patrol.include, plan)
        accept = functools.partial(self.services.serve_guest, self)
        started = await spare.serve(plan, accept, on_ready, self.storage.move_layer_into) if spare else None
        started = started or await self.start_box(plan, self.layer, progress, on_ready)
        try:
            await self.carrier.attach(started.link, plan, self.layer, progress)
            await self.twoway.attach(started.link, plan, progress)
        except BaseException:
            await started.link.stop()
            raise
        self.python = started.python
        self.patrol.watch(started.link, plan, started.covers)
        self.moves.watch(started.link, plan)
        return started.link

    async def start_box(self, plan: Plan, layer: Layer, progress: Progress, on_ready: Callable[[], object]) -> Started:
        """It is not yet the sandbox's box. `on_ready` may block, and is called once the layer has its files."""
        identity, services = self.identity, self.services
        box_id = f"{identity.id}-{next(self._boxes)}"
        site = engines.BoxContext(
            identity.gateway, box_id, self.folder.parent, plan.engine_variables, plan.box.region, identity.id
        )
        self.twoway.prepare(plan, site)
        accept = functools.partial(services.serve_guest, self)
        return await Start(plan, self.storage, layer, site, services.engines, services.agent, progress).run(
            accept, on_ready
        )

    async def take_box(self, started: Started, plan: Plan, progress: Progress) -> None:
        """In the place of the one that it has, which ends. Hold `changing` meanwhile."""
        earlier, link = self.plan, self.link
        if link:
            await self._stop_box(link, None)
        self.link, self.plan, self.python = started.link, plan, started.python
        if earlier:
            earlier.close()
        self.patrol.include(plan)
        self.patrol.watch(started.link, plan, started.covers)
        self.moves.watch(started.link, plan)
        self.services.insight.watch(self, started.link)
        await self.network.attach(started.link)
        try:
            await self.carrier.attach(started.link, plan, self.layer, progress)
            await self.twoway.attach(started.link, plan, progress)
        except SandboxError as error:
            started.link.end(f"its workspace could not be synced ({error.message})")
