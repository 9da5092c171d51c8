"""One sandbox's spare kernel: the one that came with its box, and after that one for the notebook's restart."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...errors import SandboxError
from ...planning import Plan
from ..box.connection import AgentConnection
from ..kernels.notebook import NotebookKernel
from ..kernels.process import KernelProcess
from .budget import WarmBudget
from .warm_kernel import WarmKernel, can_wait, is_affordable

if TYPE_CHECKING:
    from ..sandbox.sandbox import Sandbox

_QUIET = 1.0


class WarmKernelSlot:
    def __init__(self, sandbox: "Sandbox", room: WarmBudget) -> None:
        self.used = 0.0
        self._sandbox, self._room = sandbox, room
        self._kernel: WarmKernel | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reviewing: asyncio.Task[None] | None = None
        self._failed_beside: KernelProcess | None = None
        """No other is tried until that kernel has been restarted."""

    @property
    def memory(self) -> int:
        return self._kernel.memory if self._kernel and self._kernel.is_alive else 0

    def inherit(self, kernel: WarmKernel, link: AgentConnection, plan: Plan) -> None:
        """From a warm box. A notebook is about to use it, but another sandbox may never."""
        if self._sandbox.identity.kernel_id or is_affordable(link, plan.settings):
            self._keep(kernel)
        else:
            kernel.close()

    def drop(self) -> None:
        if kernel := self._release():
            kernel.close()

    def may_serve(self, link: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool:
        """As far as can be told without asking it."""
        return bool(self._kernel and self.memory and self._kernel.fits(link, plan, arguments))

    async def take(
        self, link: AgentConnection, plan: Plan, arguments: Sequence[str] = (), session: str | None = None
    ) -> KernelProcess | None:
        """None unless there is one that is as good as new."""
        kernel = self._release()
        if kernel and not kernel.memory:  # it is still starting
            kernel.close()
        elif kernel and (launch := await kernel.adopt(link, plan, arguments, session)):
            for notice in kernel.notices:
                self._sandbox.patrol.report(notice)
            return launch
        return None

    def review_soon(self) -> None:
        """Call it after anything that may have changed packages. It waits for a pause."""
        self.used = time.monotonic()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_QUIET, self._when_quiet)

    def _when_quiet(self) -> None:
        self._timer, sandbox = None, self._sandbox
        if not (sandbox.notebook and sandbox.link and sandbox.state == "running") or sandbox.relay.is_busy:
            return  # a cell's end calls again
        is_reviewing = self._reviewing and not self._reviewing.done()
        if (wait := _QUIET if is_reviewing else self.used + _QUIET - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(wait, self._when_quiet)
        else:
            self._reviewing = sandbox.link.tasks.spawn(self._review(sandbox.link, sandbox.notebook))

    async def _review(self, link: AgentConnection, notebook: NotebookKernel) -> None:
        arguments = notebook.request.arguments
        plan, settings = self._sandbox.planned, self._sandbox.network.rules.settings
        is_wanted = settings.pool and can_wait(plan, arguments) and is_affordable(link, settings)
        if self._kernel and is_wanted and await self._kernel.is_current(link, plan, arguments):
            return
        self.drop()
        if is_wanted and self._failed_beside is not notebook.launch and self._room.admits(settings.max_warm):
            self._keep(kernel := WarmKernel(link, plan, arguments))
            try:
                async with self._room.starting:
                    await kernel.start("beside")
            except SandboxError:
                self._failed_beside = notebook.launch
                self.drop()

    def _keep(self, kernel: WarmKernel) -> None:
        self._kernel, self.used = kernel, time.monotonic()
        self._room.kernels.add(self)

    def _release(self) -> WarmKernel | None:
        if self._reviewing and self._reviewing is not asyncio.current_task():
            self._reviewing.cancel()
        self._room.kernels.discard(self)
        kernel, self._kernel = self._kernel, None
        return kernel
