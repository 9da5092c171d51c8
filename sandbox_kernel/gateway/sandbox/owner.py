"""The task that owns a sandbox's boxes. It alone changes the state, the plan and the box.

Other tasks send it requests, which it carries out one at a time:

    NEW -> STARTING -> RUNNING -> STOPPED -> STARTING          a lost box is started again on its next use
    RUNNING or STOPPED -> RECONFIGURING or REPLACING -> RUNNING or STOPPED
    any state -> DESTROYING -> DESTROYED

It keeps these rules:

- Every request is answered, also when the sandbox is destroyed first.
- A box is published only after its mounts were checked and all features have attached to it.
- A request is interrupted when its caller leaves or the sandbox is destroyed, but only inside `scope.active()`. The
  steps that exchange a layer or stop a box are outside it, so they are never left half done.
- A new box starts before the old one ends wherever the two can coexist, so that a failure costs nothing.
"""

import asyncio
import contextlib
import dataclasses
import enum
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from ...aio import CancelScope, Interrupted, to_thread_uncancellable
from ...engines import Progress
from ...errors import SandboxError, destroyed
from ...planning import Plan
from .. import logs
from ..box import compatibility, exits
from ..box.boot import Booter, RunningBox
from ..box.connection import Accept
from ..box.exits import ExitReason
from ..box.layers import Layer, LayerStore
from .feature import Feature
from .notices import Notices
from .planner import Planner
from .replacement import LayerExchange, Replacement

log = logging.getLogger(__name__)


class State(enum.Enum):
    NEW = enum.auto()
    """No box has run yet."""
    STARTING = enum.auto()
    RUNNING = enum.auto()
    RECONFIGURING = enum.auto()
    """A new plan is being applied, to the same box or to another."""
    REPLACING = enum.auto()
    """A box with another layer or image is being started."""
    STOPPED = enum.auto()
    DESTROYING = enum.auto()
    DESTROYED = enum.auto()


def ignore_progress(text: str) -> None:
    pass


@dataclass(eq=False, kw_only=True)
class Request:
    """Something for the owner to do. Its outcome is in `error` once `is_answered` is set."""

    progress: Progress = ignore_progress
    scope: CancelScope = field(default_factory=CancelScope)
    is_answered: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class Start(Request):
    """Start a box under the present settings, unless one is running."""


@dataclass(eq=False)
class Reconfigure(Request):
    """Apply a new plan, and start another box if the running one cannot serve it."""

    choose_plan: Callable[[], Awaitable[Plan | None]]
    """Called by the owner. With None, nothing changes."""
    is_move: bool = False
    """True if the plan only follows the workspace to a new path on the host, so the box stays."""


@dataclass(eq=False)
class Replace(Request):
    replacement: Replacement


class BoxLost(Request):
    """Detach the features from a box that has ended by itself."""


class Destroy(Request):
    """Stop the box and end every feature. This is the last request."""


class BoxOwner:
    """Carries out the requests of one sandbox. Other code may read the public attributes, but never writes them."""

    def __init__(
        self,
        sandbox_id: str,
        planner: Planner,
        layers: LayerStore,
        booter: Booter,
        notices: Notices,
        features: Sequence[Feature],
        accept: Accept,
    ) -> None:
        self.state = State.NEW
        self.plan: Plan | None = None
        """The plan that the features follow. After a failed start it is newer than that of `box`."""
        self.box: RunningBox | None = None
        """The latest box, which may have ended."""
        self.end_reason: ExitReason | None = None
        """Why the sandbox is being destroyed. It is set as soon as that is requested."""
        self._planner = planner
        self._layers = layers
        self._booter = booter
        self._notices = notices
        self._features = features
        self._accept = accept
        self._active: tuple[RunningBox, AsyncExitStack] | None = None
        """The box that the features are attached to, with the stack that detaches them and then stops it."""
        self._was_lost = False
        """True if the last active box had ended before the features could detach from it."""
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._current: Request | None = None
        self._task = asyncio.create_task(self._run(sandbox_id), name=f"owner of {sandbox_id}")

    @property
    def running_box(self) -> RunningBox | None:
        return self.box if self.box and self.box.alive else None

    @property
    def is_steady(self) -> bool:
        """True if the state is RUNNING and no request is about to change that."""
        return self.state is State.RUNNING and self._requests.empty()

    async def submit(self, request: Request) -> None:
        """Wait until a request has been carried out, or raise its error. Cancelling this interrupts the request."""
        if asyncio.current_task() is self._task:
            raise RuntimeError("The owner task cannot wait for a request to itself.")
        if self.end_reason:
            raise destroyed()
        self._requests.put_nowait(request)
        try:
            await request.is_answered.wait()
        except asyncio.CancelledError:
            request.scope.cancel()
            raise
        if request.error:
            raise request.error

    def request_destroy(self, reason: ExitReason) -> None:
        """Interrupt the current request, refuse all later ones, and end the sandbox. Only the first reason counts."""
        if not self.end_reason:
            self.end_reason = reason
            if self._current:
                self._current.scope.cancel()
            self._requests.put_nowait(Destroy())

    async def wait_destroyed(self) -> None:
        await asyncio.shield(self._task)

    async def make_plan(self, layer: Layer | None = None, moved_to: str | None = None) -> Plan:
        return await self._planner.plan(self.plan, self._layers, layer, moved_to)

    async def _run(self, sandbox_id: str) -> None:
        logs.current_sandbox.set(sandbox_id)
        while not isinstance(request := await self._requests.get(), Destroy):
            self._current = request
            try:
                await self._carry_out(request)
            except Interrupted:
                log.debug("%s was interrupted", type(request).__name__)
                request.error = destroyed()  # a caller who has left reads no answer
            except Exception as error:
                # No caller reports these. A refusal whose caller has left is no fault, though.
                if isinstance(request, BoxLost) or (request.scope.is_cancelled and not isinstance(error, SandboxError)):
                    log.exception("%s failed", type(request).__name__)
                else:
                    log.debug("%s failed: %r", type(request).__name__, error)
                request.error = error
            self._current = None
            self._enter(State.RUNNING if self.running_box else State.STOPPED if self.box else State.NEW)
            request.is_answered.set()
        self._enter(State.DESTROYING)
        try:
            await self._destroy()
        finally:
            self._enter(State.DESTROYED)

    async def _carry_out(self, request: Request) -> None:
        if self.end_reason or request.scope.is_cancelled:
            raise Interrupted
        match request:
            case Start() if not self.running_box:
                self._enter(State.STARTING)
                await self._reconfigure(request, self.make_plan)
            case Reconfigure():
                self._enter(State.RECONFIGURING)
                await self._reconfigure(request, request.choose_plan, request.is_move)
            case Replace():
                self._enter(State.REPLACING)
                await self._replace(request, request.replacement)
            case BoxLost() if not self.running_box:
                await self._stop_box()

    def _enter(self, state: State) -> None:
        if state is not self.state:
            log.debug("State %s -> %s", self.state.name, state.name)
            self.state = state

    async def _reconfigure(
        self, request: Request, choose_plan: Callable[[], Awaitable[Plan | None]], is_move: bool = False
    ) -> None:
        old_plan = self.plan
        old_layer = self._layers.layer
        if (plan := await choose_plan()) is None:
            return
        box = self.running_box
        if box and (is_move or box.plan.box == plan.box):
            log.debug("The running box serves the new plan")
            await self._keep_box(box, plan)
        # An overlay can be mounted only once, and an engine's own volumes may serve only one box at a time.
        elif box and self._layer.is_whole and not plan.box.spec.volumes:
            log.debug("The new plan needs another box, which starts before the old one ends")
            await self._start_then_stop(request, plan)
        else:
            await self._stop_then_start(request, plan)
        if old_plan and not is_move:
            self._announce_changes(old_plan, plan, old_layer)
            if old_plan.volumes or old_layer is not self._layer:
                await to_thread_uncancellable(self._layers.detach_others, plan.volumes)

    async def _keep_box(self, box: RunningBox, plan: Plan) -> None:
        await self._use_plan(plan)
        self.box = box = dataclasses.replace(box, plan=plan)
        for feature in self._features:
            await feature.reconfigured(box)

    async def _start_then_stop(self, request: Request, plan: Plan) -> None:
        async with AsyncExitStack() as undo:
            undo.callback(plan.close)
            async with request.scope.active():
                box = await self._boot(plan, self._layer, request.progress)
                undo.push_async_callback(box.connection.stop)
            await self._stop_box()  # first, since the new rules and secrets are not meant for its processes
            await self._use_plan(plan)
            undo.pop_all()
        self.box = await self._activate(box, request.progress)

    async def _stop_then_start(self, request: Request, plan: Plan) -> None:
        await self._stop_box()
        if self.plan and self.plan.box != plan.box:
            await self._fetch_unsaved_work(self.plan)
        await self._use_plan(plan)
        async with request.scope.active():
            box = await self._boot(plan, self._layer, request.progress)
            self.box = await self._activate(box, request.progress)

    async def _replace(self, request: Request, replacement: Replacement) -> None:
        old_plan = self.plan
        assert old_plan
        if replacement.wipe_workspace:
            if self.box:
                self.box.connection.end_with(exits.BOX_WIPED)  # so that nothing is fetched from it
            await self._stop_box()
            await replacement.wipe_workspace()
        exchange = LayerExchange(replacement, self._layers, self._booter, self._notices)
        async with AsyncExitStack() as undo:
            box = await self._prepare_replacement(request, replacement, exchange, undo)
            await exchange.commit()
            undo.pop_all()
        log.debug("The sandbox was %s, and its new box takes over", replacement.done)
        exchange.keep_workspace()
        for feature in self._features:
            await feature.commit_replacement(replacement)
        await self._stop_box()
        self._set_plan(box.plan)
        with contextlib.suppress(SandboxError):  # the layer is the new one even so, and the box's exit reason says why
            await self._activate(box, request.progress)
        self.box = box
        await exchange.discard_old_layer(box.plan)
        await to_thread_uncancellable(self._layers.detach_others, box.plan.volumes)
        for callback in replacement.afterwards:
            await callback(box.plan)

    async def _prepare_replacement(
        self, request: Request, replacement: Replacement, exchange: LayerExchange, undo: AsyncExitStack
    ) -> RunningBox:
        """Start the new box beside the old one. Everything that this does is taken back by unwinding `undo`."""
        old_plan = self.plan
        assert old_plan
        async with request.scope.active():
            layer = await exchange.prepare(old_plan, undo)
        undo.push_async_callback(to_thread_uncancellable, self._layers.detach_others, old_plan.volumes)
        plan = await self.make_plan(layer)
        undo.callback(plan.close)
        undo.push_async_callback(self._tell_features, old_plan)
        await self._tell_features(plan)
        async with request.scope.active():
            box = await self._boot(plan, layer, request.progress)
            undo.push_async_callback(box.connection.stop)
            if replacement.base:
                await compatibility.check_box(replacement.base, box.connection, plan, box.python)
            for feature in self._features:
                await feature.prepare_replacement(box, replacement, undo)
        return box

    async def _destroy(self) -> None:
        """Take every step, even if an earlier one fails. The stack runs them from the last to the first."""
        assert self.end_reason
        log.debug("Destroying the sandbox: %r", self.end_reason.message)
        async with AsyncExitStack() as steps:
            if self.plan:
                steps.callback(self.plan.close)
            for feature in self._features:
                steps.push_async_callback(feature.after_destroy)
            if self.plan:
                steps.push_async_callback(self._fetch_unsaved_work, self.plan)
            steps.push_async_callback(self._stop_box)
            for feature in self._features:
                steps.push_async_callback(feature.before_destroy)

    async def _boot(self, plan: Plan, layer: Layer, progress: Progress) -> RunningBox:
        """Get a box for a plan: a warm one if a feature has one that fits, and otherwise a new one."""
        for feature in self._features:
            await feature.admit(plan)
        for feature in self._features:
            if box := await feature.provide_box(plan, layer, self._accept):
                return box
        return await self._booter.boot(plan, layer, self._accept, progress)

    async def _activate(self, box: RunningBox, progress: Progress) -> RunningBox:
        """Attach the features to a box. Every box passes through here. On an error, the box is stopped."""
        assert self._active is None
        connection = box.connection
        async with AsyncExitStack() as attachments:
            attachments.push_async_callback(lambda: connection.stop(self.end_reason or exits.BOX_REPLACED))
            try:
                for feature in self._features:
                    await attachments.enter_async_context(feature.attached(box, progress))
            except BaseException as error:
                # The box ends before the features detach, so that none saves anything from a half-filled box.
                detail = f" ({error.message})" if isinstance(error, SandboxError) else ""
                connection.end(f"it could not be given its files{detail}")
                raise
            self._active = box, attachments.pop_all()
        connection.on_exit(lambda: self._requests.put_nowait(BoxLost()))
        return box

    async def _stop_box(self) -> None:
        """Detach the features from the active box, if there is one, and wait until it has gone."""
        if self._active:
            box, attachments = self._active
            self._active = None
            self._was_lost = not box.alive
            await attachments.aclose()

    async def _fetch_unsaved_work(self, plan: Plan) -> None:
        """Run one more box on a plan that is being left, if its last box was lost with work still on the engine."""
        if self._was_lost and any(feature.has_unsaved_work for feature in self._features):
            log.debug("Starting a box to fetch what the lost one left")
            with contextlib.suppress(SandboxError):
                box = await self._booter.boot(plan, self._layer, self._accept, ignore_progress)
                await self._activate(box, ignore_progress)
                await self._stop_box()

    async def _use_plan(self, plan: Plan) -> None:
        try:
            await self._tell_features(plan)
        except BaseException:
            plan.close()
            raise
        self._set_plan(plan)

    async def _tell_features(self, plan: Plan) -> None:
        for feature in self._features:
            await feature.use_plan(plan)

    def _set_plan(self, plan: Plan) -> None:
        if self.plan:
            self.plan.close()
        self.plan = plan

    @property
    def _layer(self) -> Layer:
        assert self._layers.layer
        return self._layers.layer

    def _announce_changes(self, old_plan: Plan, plan: Plan, old_layer: Layer | None) -> None:
        """Tell the user what a restart has changed that they may not expect."""
        for notice in plan.notices:
            if notice not in old_plan.notices:
                self._notices.show(notice)
        if self._layers.is_outdated:
            self._notices.show(
                "Keeping packages, and a volume at /sandbox, begin when a sandbox is created. Shut the kernel down "
                "and start it again for that change to hold. A snapshot can carry over what is installed now.",
                keep=True,
            )
        if old_layer and old_layer.is_kept and old_layer is not self._layer:
            if self._layer.is_kept:
                notice = (
                    f"The packages and home folder that this kernel had stay with {old_plan.workspace.path}. "
                    f"It now has those of {plan.workspace.path}."
                )
            else:
                notice = "From now on, what this kernel installs or saves in its home folder ends with it."
            self._notices.show(notice, keep=True)
