"""The pool's part of one sandbox: the warm box that it claimed, and a warm kernel for its next start or restart."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence

from ...errors import SandboxError
from ...planning import Plan
from ..box.boot import RunningBox
from ..box.connection import Accept, AgentConnection
from ..box.layers import Layer
from ..kernels.notebook import Kernels, NotebookKernel
from ..kernels.process import KernelProcess
from ..network.network import Network
from ..sandbox.feature import LAYER_EVENTS, Feature
from ..sandbox.sandbox import Sandbox
from .warm_box import WarmBox
from .warm_kernel import WarmKernel, can_prestart, is_affordable

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
"""How long a notebook must be idle before a warm kernel is checked or started."""
_SAFE_FOR = 300
"""Seconds after its last use for which a notebook keeps its warm kernel, so that busy ones do not take turns."""


class WarmBudget:
    """The one cap on a gateway's warm boxes and warm kernels. Boxes come first, and kernels get what is left."""

    def __init__(self) -> None:
        self.boxes = 0
        self.kernels: set[WarmStart] = set()
        """The sandboxes that have a warm kernel."""
        self.starting = asyncio.Lock()
        """Warm boxes and kernels start one at a time, so that they take one core at most."""

    def admits(self, cap: int) -> bool:
        """Return True if one more warm kernel fits. That of a notebook which has long been idle may be ended for it."""
        self.trim(cap - 1, unused_since=time.monotonic() - _SAFE_FOR)
        return self.boxes + len(self.kernels) < cap

    def trim(self, cap: int, unused_since: float = math.inf) -> None:
        """End warm kernels, the least recently used first, until the total is within the cap."""
        for holder in sorted(self.kernels, key=lambda holder: holder.last_used):
            if self.boxes + len(self.kernels) > cap and holder.last_used < unused_since:
                holder.drop()


class WarmStart(Feature):
    """Offers the claimed warm box as the sandbox's first box, and keeps at most one warm kernel in the running box."""

    def __init__(self, sandbox: Sandbox, network: Network, budget: WarmBudget, warm_box: WarmBox | None) -> None:
        self.last_used = 0.0
        self._sandbox = sandbox
        self._budget = budget
        self._warm_box = warm_box
        self._kernel: WarmKernel | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reviewing: asyncio.Task[None] | None = None
        self._failed_beside: KernelProcess | None = None
        """The notebook's kernel beside which a warm one failed to start. None is tried again until a restart."""
        if warm_box:
            network.use_warm_box(warm_box.authority, warm_box.placeholders, warm_box.config_sender)
            sandbox.booter.expect_volumes(warm_box.box.plan)

    @property
    def memory(self) -> int:
        """The bytes that the warm kernel takes, or 0 if none is ready."""
        return self._kernel.memory if self._kernel and self._kernel.is_alive else 0

    async def provide_box(self, plan: Plan, layer: Layer, accept: Accept) -> RunningBox | None:
        warm_box = self._warm_box
        self._warm_box = None
        if not (warm_box and (box := await warm_box.bind(plan, layer, accept, self._sandbox.layers.move_layer_into))):
            return None
        # A notebook is about to use the kernel, but another sandbox may never.
        if warm_box.kernel and (self._sandbox.identity.kernel_id or is_affordable(box.connection, plan.settings)):
            self._keep(warm_box.kernel)
        elif warm_box.kernel:
            warm_box.kernel.close()
        return box

    async def before_destroy(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.drop()
        if self._warm_box:
            await self._warm_box.stop()

    def on_event(self, kind: str, details: Mapping[str, object]) -> None:
        if kind in LAYER_EVENTS:
            self.review_soon()

    def drop(self) -> None:
        """End the warm kernel, if there is one."""
        if kernel := self._release():
            kernel.close()

    def may_serve(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        """Return True if the warm kernel seems to fit, as far as can be told without asking it."""
        return bool(self._kernel and self.memory and self._kernel.fits(connection, plan, arguments))

    async def take(
        self, connection: AgentConnection, plan: Plan, arguments: Sequence[str] = (), session: str | None = None
    ) -> KernelProcess | None:
        """Hand over the warm kernel if it is as good as a new one. Otherwise end it and return None."""
        kernel = self._release()
        if kernel and not kernel.memory:  # it is still starting
            kernel.close()
        elif kernel and (process := await kernel.adopt(connection, plan, arguments, session)):
            for notice in kernel.notices:
                self._sandbox.notices.show(notice, keep=True)
            return process
        return None

    def review_soon(self) -> None:
        """At the next pause, replace the warm kernel if it is missing or out of date."""
        self.last_used = time.monotonic()
        if self._timer is None and not self._sandbox.is_ending:
            self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._review_if_quiet)

    def _review_if_quiet(self) -> None:
        self._timer = None
        box = self._sandbox.running_box
        notebook = self._sandbox.feature(Kernels).notebook
        if not (box and notebook) or self._sandbox.relay.is_busy:
            return  # the end of the cell calls `review_soon` again
        is_reviewing = self._reviewing and not self._reviewing.done()
        wait = _QUIET_SECONDS if is_reviewing else self.last_used + _QUIET_SECONDS - time.monotonic()
        if wait > 0:
            self._timer = asyncio.get_running_loop().call_later(wait, self._review_if_quiet)
        else:
            self._reviewing = box.connection.tasks.spawn(self._review(box, notebook))

    async def _review(self, box: RunningBox, notebook: NotebookKernel) -> None:
        arguments = notebook.request.arguments
        settings = self._sandbox.settings
        is_wanted = settings.pool and can_prestart(box.plan, arguments) and is_affordable(box.connection, settings)
        if self._kernel and is_wanted and await self._kernel.is_current(box.connection, box.plan, arguments):
            return
        self.drop()
        if is_wanted and self._failed_beside is not notebook.process and self._budget.admits(settings.max_warm):
            log.debug("Starting a warm kernel for the next restart")
            kernel = WarmKernel(box.connection, box.plan, arguments)
            self._keep(kernel)
            try:
                async with self._budget.starting:
                    await kernel.start("beside")
            except SandboxError as error:
                log.debug("The warm kernel did not start: %r", error.message)
                self._failed_beside = notebook.process
                self.drop()

    def _keep(self, kernel: WarmKernel) -> None:
        self._kernel = kernel
        self.last_used = time.monotonic()
        self._budget.kernels.add(self)

    def _release(self) -> WarmKernel | None:
        if self._reviewing and self._reviewing is not asyncio.current_task():
            self._reviewing.cancel()
        self._budget.kernels.discard(self)
        kernel = self._kernel
        self._kernel = None
        return kernel
