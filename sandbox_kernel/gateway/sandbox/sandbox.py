"""A sandbox: an identity, a policy and a layer, which outlive the boxes that run them."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from ...aio import Interrupted, TaskSet, run_until
from ...engines import Progress
from ...errors import SandboxError, destroyed, still_starting
from ...planning import Plan
from ...policy.access import Target
from ...policy.settings import Settings
from ...wire.aio import Channel
from ..box.boot import Booter, BoxHost, RunningBox
from ..box.exits import ExitReason
from ..box.layers import Layer, LayerStore
from ..relay import CellHooks, CellSummary, Relay
from .feature import Feature
from .notices import Notices
from .owner import BoxOwner, Reconfigure, Replace, Start, State, ignore_progress
from .planner import Planner
from .replacement import Replacement

T = TypeVar("T")
F = TypeVar("F", bound=Feature)

_IDLE_CHECKS = 10
"""How often, in one idle period, a sandbox is checked for work that no call is waiting for."""
_REPLY_GRACE = 0.1
"""Seconds for the reply to a guest's call to reach it, before its box is replaced."""


@dataclass(frozen=True)
class Identity:
    id: str
    name: str
    owner: str
    kernel_id: str | None
    gateway: str
    title: str = ""
    agent: str | None = None
    """The name of the MCP client that created the sandbox, if one did."""


ServeGuest = Callable[["Sandbox", Channel, str], Awaitable[None]]
"""Serves a channel that a sandbox's guest has opened. The last argument is the channel's label."""


class IdleTimer:
    """When one sandbox was last used, and whether it is being used now."""

    def __init__(self) -> None:
        self.idle_timeout: float | None = None
        """The seconds without use after which it ends. None unless it has the default lifetime."""
        self._last_used = time.time()
        self._users = 0
        self._not_before = 0.0

    @property
    def last_used(self) -> float:
        return time.time() if self._users else self._last_used

    @property
    def deadline(self) -> float | None:
        """When it ends unless it is used again."""
        return None if self.idle_timeout is None else max(self.last_used + self.idle_timeout, self._not_before)

    def touch(self) -> None:
        self._last_used = time.time()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Count the whole of the block as use."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.touch()

    def postpone(self, moment: float) -> None:
        """Have it last until then, even if it is not used."""
        self._not_before = moment

    async def until_idle(self, is_working: Callable[[], Awaitable[bool]]) -> None:
        """Return once the deadline has passed. `is_working` finds work that nothing reports, which counts as use."""
        while self.idle_timeout and (deadline := self.deadline) and (left := deadline - time.time()) > 0:
            await asyncio.sleep(min(left, self.idle_timeout / _IDLE_CHECKS))
            if not self._users and await is_working():
                self.touch()


class SaveLease:
    """The right to read the layer for a snapshot, or to replace it. Only one holder has it at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._users_waiting = 0
        self._is_wanted = asyncio.Event()

    async def save(self, work: Callable[[], Awaitable[T]], is_users: bool) -> T:
        """Hold the lease while `work` runs. A guest's save is cancelled if the user wants to replace the layer."""
        async with self._lock:
            try:
                return await (work() if is_users else run_until(work(), self._is_wanted.wait()))
            except Interrupted:
                message = "The snapshot was cancelled because a reset or restore started."
                raise SandboxError("sandbox_busy", message, "Try again.") from None

    @contextlib.asynccontextmanager
    async def replacing(self, is_users: bool) -> AsyncIterator[None]:
        """Hold the lease during the block."""
        if is_users:
            self._users_waiting += 1
            self._is_wanted.set()
        try:
            await self._lock.acquire()
        finally:
            if is_users:
                self._users_waiting -= 1
            if not self._users_waiting:
                self._is_wanted.clear()
        try:
            yield
        finally:
            self._lock.release()


class Sandbox:
    """What features and handlers use of a sandbox. Every change of box goes to the owner task, in `owner.py`."""

    def __init__(
        self,
        identity: Identity,
        host: BoxHost,
        planner: Planner,
        layers: LayerStore,
        serve_guest: ServeGuest,
        create_features: Callable[["Sandbox"], Iterable[Feature]],
        parent: "Sandbox | None",
    ) -> None:
        self.identity = identity
        self.parent = parent
        self.created = time.time()
        self.planner = planner
        self.layers = layers
        self.booter = Booter(host, identity.id, layers)
        hooks = CellHooks(
            is_box_current=lambda: all(feature.is_box_current() for feature in self._features),
            before_cell=self._before_cell,
            after_cell=self._after_cell,
            on_executed=functools.partial(self.record, "executed", by="user"),
            on_output_cut=functools.partial(self.record, "limit-exceeded", limit="output"),
        )
        self.relay = Relay(self.folder, hooks)
        self.notices = Notices(self.relay)
        self.activity = IdleTimer()
        self.save_lease = SaveLease()
        self.long_reads = asyncio.Lock()
        """Held during a long read of the stores, so that a guest cannot occupy all the gateway's threads."""
        self.shared_with: set[str] = parent.shared_with if parent else set()
        """The MCP clients that the user lets use this sandbox."""
        self.is_set_up = False
        """True once the `create` operation is over. Until then, MCP clients and parents may not use the sandbox."""
        self._ending = asyncio.Event()
        self._replacements = TaskSet()
        self._after_cell_replacement: asyncio.Task[None] | None = None
        self._features = list(create_features(self))
        self._features_by_class = {type(feature): feature for feature in self._features}
        accept = functools.partial(serve_guest, self)
        self._owner = BoxOwner(identity.id, planner, layers, self.booter, self.notices, self._features, accept)

    def feature(self, kind: type[F]) -> F:
        """Return this sandbox's instance of a feature."""
        feature = self._features_by_class[kind]
        assert isinstance(feature, kind)
        return feature

    @property
    def state(self) -> State:
        return self._owner.state

    @property
    def status(self) -> Literal["starting", "running", "stopped", "destroyed"]:
        """The state as users see it. A box counts as running until it ends, even while another is being started."""
        if self.is_ending:
            return "destroyed"
        if self.box is None:
            return "starting"
        return "running" if self.box.alive else "stopped"

    @property
    def box(self) -> RunningBox | None:
        """The latest box, which may have ended. To run something, use `ensure_running`."""
        return self._owner.box

    @property
    def running_box(self) -> RunningBox | None:
        """The latest box, unless it has ended or the sandbox is being destroyed."""
        return None if self.is_ending else self._owner.running_box

    @property
    def plan(self) -> Plan | None:
        return self._owner.plan

    def require_plan(self) -> Plan:
        """Return the plan, or raise SandboxError if the sandbox is too new to have one."""
        if self.plan is None:
            raise still_starting()
        return self.plan

    @property
    def settings(self) -> Settings:
        """The last settings that could be read. They may be newer than the plan's."""
        return self.planner.latest_settings or self.require_plan().settings

    @property
    def layer(self) -> Layer:
        assert self.layers.layer
        return self.layers.layer

    @property
    def folder(self) -> Path:
        """The folder on the host for the sandbox's sockets."""
        return self.planner.folders.runtime

    @property
    def end_reason(self) -> ExitReason | None:
        """Why the sandbox is being destroyed, and what goes with it. None until that has been requested."""
        return self._owner.end_reason

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    @property
    def target(self) -> Target:
        """Who may use the sandbox. For a child, that is whoever may use its parent."""
        if self.parent:
            return replace(self.parent.target, sandbox=self.identity.id, parent=self.parent.identity.id)
        agents = frozenset({*self.shared_with, *filter(None, [self.identity.agent])})
        return Target(self.identity.owner, self.identity.id, agents)

    def touch(self) -> None:
        """Count this moment as a use of the sandbox."""
        self.activity.touch()

    def record(self, kind: str, **details: object) -> None:
        """Pass an event to the features, one of which stores it."""
        for feature in self._features:
            feature.on_event(kind, details)

    async def ensure_running(self, progress: Progress = ignore_progress) -> RunningBox:
        """Return a box that is ready for use, and start one if there is none."""
        for feature in self._features:
            await feature.catch_up()
        box = await self._prepare_box(progress)
        # A feature ends a box that it cannot make safe, such as one whose protected file was replaced.
        return box if box.alive else await self._prepare_box(progress)

    async def before_command(self, box: RunningBox) -> None:
        """Let the features get ready for code that does not come from the notebook."""
        for feature in self._features:
            await feature.before_run(box, None)

    async def during_call(self, operation: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run the handler of a call inside the features' `during_call` blocks."""
        async with contextlib.AsyncExitStack() as stack:
            for feature in self._features:
                await stack.enter_async_context(feature.during_call(operation))
            return await work()

    async def make_plan(self, layer: Layer | None = None, moved_to: str | None = None) -> Plan:
        """Plan a box under the present settings. Call it only from the `choose_plan` of `reconfigure`."""
        return await self._owner.make_plan(layer, moved_to)

    async def reconfigure(
        self,
        choose_plan: Callable[[], Awaitable[Plan | None]],
        progress: Progress = ignore_progress,
        is_move: bool = False,
    ) -> None:
        """Apply the plan that `choose_plan` returns. The box does not change while that function runs."""
        await self._owner.submit(Reconfigure(choose_plan, is_move, progress=progress))

    async def replace_now(self, replacement: Replacement, progress: Progress = ignore_progress) -> None:
        """Replace the box, which fails a running cell. The replacement goes on even if the caller is cancelled."""

        async def work() -> SandboxError | None:
            with self.relay.holding():
                return await self._replace(replacement, progress, is_users=True)

        if error := await asyncio.shield(self._replacements.spawn(work())):
            raise error

    def replace_after_cell(self, replacement: Replacement) -> None:
        """Replace the box once the running cell has ended. This is for a guest, whose call comes from that box."""
        if self.is_replacement_pending:
            raise SandboxError("sandbox_busy", "The sandbox is about to be replaced already.", "Ask in the next cell.")
        layer = self.layer
        holding = contextlib.ExitStack()
        holding.enter_context(self.relay.holding())
        reply = self.relay.hold_reply()

        async def work() -> None:
            error = None
            with holding:
                try:
                    if reply:
                        await self.unless_destroyed(reply.reached.wait())
                    await asyncio.sleep(0 if reply and reply.messages else _REPLY_GRACE)
                    if self.layer is layer:  # or else the user has replaced it meanwhile
                        error = await self._replace(replacement, self.notices.show, is_users=False)
                except SandboxError:
                    return
                finally:
                    self._after_cell_replacement = None
                    if not self.is_ending:
                        await self.relay.release_reply(reply, error)
            if error and not self.relay.kernel:
                self.notices.keep(f"{error.message} {error.hint}")

        self._after_cell_replacement = self._replacements.spawn(work())

    @property
    def is_replacement_pending(self) -> bool:
        """True while a replacement that the guest asked for has neither happened nor failed."""
        return self._after_cell_replacement is not None

    async def wait_for_replacements(self) -> None:
        """Wait until the replacements that have been requested so far have happened or failed."""
        await self._replacements.finish()

    async def unless_destroyed(self, work: Awaitable[T]) -> T:
        """Return the result of `work`. If the sandbox is destroyed first, cancel the work and raise SandboxError."""
        try:
            return await run_until(work, self._ending.wait())
        except Interrupted:
            raise destroyed() from None

    def request_destroy(self, reason: ExitReason) -> None:
        """Begin to end the sandbox. Use `Gateway.destroy`, which also removes its files and its children."""
        self._ending.set()
        self._owner.request_destroy(reason)

    async def wait_destroyed(self) -> None:
        """Wait until the last box has gone and the features have ended."""
        try:
            await self._owner.wait_destroyed()
        finally:
            await self._replacements.finish()
            await self.relay.close()
            for notice in await self.planner.finish():
                self.notices.keep(notice)

    async def _prepare_box(self, progress: Progress) -> RunningBox:
        if not (self._owner.is_steady and self.running_box):
            await self._owner.submit(Start(progress=progress))
        box = self.box
        assert box
        self.touch()
        for feature in self._features:
            await feature.before_use(box)
        return box

    async def _replace(self, replacement: Replacement, progress: Progress, is_users: bool) -> SandboxError | None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                await self.unless_destroyed(stack.enter_async_context(self.save_lease.replacing(is_users)))
                # Only the owner knows whether a destroy came too late to stop the exchange, so wait for its answer.
                await self._owner.submit(Replace(replacement, progress=progress))
        except SandboxError as error:
            return error
        return None

    async def _before_cell(self) -> None:
        box = self.box
        assert box
        cell = self.relay.execution
        for feature in self._features:
            await feature.before_use(box)
        for feature in self._features:
            await feature.before_run(box, cell)

    async def _after_cell(self, cell: CellSummary) -> None:
        for feature in reversed(self._features):
            await feature.after_cell(cell)
