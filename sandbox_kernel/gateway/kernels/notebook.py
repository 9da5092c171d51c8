"""The kernel that Jupyter asked for. To Jupyter it is one process, through all the boxes that it moves to."""

import asyncio
import contextlib

from ...aio import wait_any
from ...api.kernels import RunKernel
from ..relay import Relay
from .process import KernelProcess, ending_of
from .result import ExecutionResult, execute_request


class NotebookKernel:
    def __init__(self, relay: Relay, request: RunKernel, launch: KernelProcess) -> None:
        self.request, self.launch = request, launch
        self._relay = relay

    @property
    def is_alive(self) -> bool:
        launch = self.launch
        return launch.link.alive and launch.kernel.ready.is_set() and not launch.exited.done()

    async def until_exit(self) -> int:
        while True:
            await asyncio.wait([(launch := self.launch).exited])
            if launch is self.launch:
                return launch.exited.result()

    async def move_to(self, launch: KernelProcess, why: str) -> None:
        with contextlib.closing(self.launch):
            self.launch = launch
            self._relay.screen.configure(launch.plan.settings.profile.outputs)
            await self._relay.switch(launch.kernel, why)

    async def run_first(self, code: str, outcome: ExecutionResult) -> None:
        """From the relay's `before_cell`, when the kernel is idle."""
        request, kernel = execute_request(code, silent=True), self.launch.kernel
        with self._relay.listening(request, outcome.add):
            await kernel.send("shell", request)
            await wait_any(outcome.is_over, kernel.gone)
        if not outcome.is_over.is_set():
            outcome.fail("KernelDied", str(ending_of(kernel)))
