"""A sandbox's kernels, and the life of the one that Jupyter asked for."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from typing import Literal, Protocol

from ...aio import wait_any
from ...api.kernels import RunKernel
from ...engines import Progress
from ...errors import SandboxError
from ...planning import Plan
from ..box.boot import RunningBox
from ..box.connection import AgentConnection
from ..box.exits import ExitReason
from ..relay import GuestKernel, Relay
from ..sandbox.feature import Feature
from ..sandbox.owner import ignore_progress
from ..sandbox.replacement import Replacement
from ..sandbox.sandbox import Sandbox
from .code_kernels import CodeKernels
from .namespace import Run
from .process import KernelProcess, exit_reason_of
from .result import ExecutionResult, execute_request

log = logging.getLogger(__name__)


class WarmKernels(Protocol):
    """The source of kernels that were started in advance. The pool provides it."""

    def may_serve(self, connection: AgentConnection, plan: Plan, arguments: Sequence[str]) -> bool: ...

    async def take(
        self, connection: AgentConnection, plan: Plan, arguments: Sequence[str] = (), session: str | None = None
    ) -> KernelProcess | None: ...

    def drop(self) -> None: ...

    def review_soon(self) -> None: ...


class NotebookKernel:
    """The kernel that Jupyter asked for. Jupyter sees one process, through all the boxes that it moves to."""

    def __init__(self, relay: Relay, request: RunKernel, process: KernelProcess) -> None:
        self.request = request
        self.process = process
        self._relay = relay

    @property
    def is_alive(self) -> bool:
        """True if the kernel takes requests. One that was told to end is not alive, so no new box revives it."""
        kernel = self.process.kernel
        return self.process.is_alive and kernel.ready.is_set() and not kernel.killed

    async def wait_for_exit(self) -> int:
        """Return the exit status of the first process that ends without having been replaced."""
        while True:
            process = self.process
            await asyncio.wait([process.exited])
            if process is self.process:
                return process.exited.result()

    async def move_to(self, process: KernelProcess, why: str) -> None:
        """Put another process behind Jupyter's sockets. A running cell fails with the message `why`."""
        with contextlib.closing(self.process):
            self.process = process
            self._relay.output_gate.configure(process.plan.settings.profile.outputs)
            await self._relay.switch_kernel(process.kernel, why)

    async def run_first(self, code: str, result: ExecutionResult) -> None:
        """Run code ahead of the waiting cells. Call it only while the relay is keeping the kernel idle."""
        request = execute_request(code, silent=True)
        kernel = self.process.kernel
        with self._relay.listening(request, result.add):
            await kernel.send("shell", request)
            await wait_any(result.is_over, kernel.gone)
        if not result.is_over.is_set():
            result.fail("KernelDied", str(exit_reason_of(kernel)))


class Kernels(Feature):
    """One sandbox's notebook kernel, if it has one, and the kernels of `run-code`."""

    def __init__(self, sandbox: Sandbox, warm_kernels: WarmKernels) -> None:
        self.notebook: NotebookKernel | None = None
        self.code = CodeKernels(
            lambda: sandbox.layer.resume_env(0), warm_kernels.take, functools.partial(self._record_end, "own")
        )
        self._sandbox = sandbox
        self._relay = sandbox.relay
        self._warm_kernels = warm_kernels
        self._next_process: KernelProcess | None = None
        """The notebook's kernel in the box that is about to replace the running one."""

    async def run_notebook(self, box: RunningBox, request: RunKernel, on_ready: Callable[[], Awaitable[None]]) -> int:
        """Run the notebook's kernel, and return its exit status. Cancelling this kills the kernel.

        `on_ready` is awaited as soon as Jupyter may send requests. The relay must be listening.
        """
        sandbox = self._sandbox
        self._relay.output_gate.configure(box.plan.settings.profile.outputs)
        resume_env = box.layer.resume_env(0) if box.plan.kernel.is_ipython else {}
        expects_warm = not resume_env and self._warm_kernels.may_serve(box.connection, box.plan, request.arguments)
        warm = None
        if expects_warm:
            # Jupyter pauses after a start, for about as long as the warm kernel takes, so the two can overlap.
            async with self._relay.expecting:
                await on_ready()
                warm = await self._warm_kernels.take(box.connection, box.plan, request.arguments, request.session_name)
        else:
            self._warm_kernels.drop()
        log.debug("The notebook's kernel starts %s", "warm" if warm else "cold")
        notebook = self.notebook = NotebookKernel(self._relay, request, warm or KernelProcess(box.connection, box.plan))
        with self._relay.serving(notebook.process.kernel), self._failing_if_destroyed():
            try:
                if not warm:
                    with box.layer.hint_on_failure():
                        await notebook.process.start(request.arguments, request.session_name, resume_env)
                if not expects_warm:
                    await on_ready()
                self._warm_kernels.review_soon()
                status = await notebook.wait_for_exit()
                log.debug("The notebook's kernel exited with status %d", status)
                death = await self._report_death(notebook.process)
            finally:
                self.notebook = None
                notebook.process.close()
        if death:  # under the next cell too, since running the last one again would clear its outputs
            sandbox.notices.withdraw(str(death))  # it may have found no cell to go under
            sandbox.notices.show(f"This kernel is new, so the earlier variables have gone. {death}")
        return status

    def runner(self, box: RunningBox, notebook: GuestKernel | None, progress: Progress = ignore_progress) -> Run:
        """Return a function that runs Python after the notebook's cells, or in the kernel of `run-code` if None."""

        async def run(code: str, result: ExecutionResult) -> None:
            if notebook is None:
                await self.code.run(box.connection, box.plan, True, code, result, asyncio.Event())
                return
            if self._relay.is_busy:
                progress("Waiting for the notebook's cells to end.")
            await self.code.run_in_notebook(self._relay, notebook, code, result, asyncio.Event())

        return run

    async def before_use(self, box: RunningBox) -> None:
        """Wait for a kernel that Jupyter already believes to be up, so that a call finds it too."""
        await self._relay.expected_kernel()

    async def prepare_replacement(self, box: RunningBox, replacement: Replacement, undo: AsyncExitStack) -> None:
        """Start the notebook's next kernel in the new box."""
        self._next_process = None
        await self._relay.expected_kernel()
        notebook = self.notebook
        if not (notebook and notebook.is_alive):
            return
        process = undo.enter_context(contextlib.closing(KernelProcess(box.connection, box.plan)))
        env = box.layer.resume_env(self._relay.last_execution_count) if box.plan.kernel.is_ipython else {}
        try:
            await process.start(notebook.request.arguments, notebook.request.session_name, env)
        except SandboxError as error:
            hint = "The sandbox stays as it was."
            if replacement.loads_namespace:
                hint = f"Its variables may be the cause: a restore takes `--no-variables`. {hint}"
            raise SandboxError(error.reason, error.message, hint) from None
        self._next_process = process

    async def commit_replacement(self, replacement: Replacement) -> None:
        process = self._next_process
        self._next_process = None
        if process and self.notebook and self.notebook.is_alive:
            await self.notebook.move_to(process, f"The sandbox was {replacement.done} while this cell ran.")
        elif process:
            process.close()

    async def _report_death(self, process: KernelProcess) -> ExitReason | None:
        """Pass on a kernel's last outputs. If nobody asked it to end, record why it did, and return that."""
        await process.kernel.drain()
        reason = process.exit_reason
        if not reason or process.kernel.killed or self._sandbox.is_ending:
            return None
        await process.free_memory()
        self._record_end("notebook", reason)
        if self._relay.is_busy:
            self._sandbox.notices.show(str(reason))
        return reason

    def _record_end(self, kernel: Literal["own", "notebook"], reason: ExitReason) -> None:
        self._sandbox.record("kernel-ended", kernel=kernel, cause=reason.cause, message=reason.message)

    @contextlib.contextmanager
    def _failing_if_destroyed(self) -> Iterator[None]:
        """If the sandbox is destroyed during the block, fail the running cell and the call with the reason."""
        sandbox = self._sandbox
        try:
            yield
        except SandboxError:
            if not (sandbox.end_reason and sandbox.end_reason.cause == "lifetime"):
                raise
        if reason := sandbox.end_reason:
            error = SandboxError("kernel_failed", reason.message, reason.hint if reason.cause == "lifetime" else "")
            self._relay.fail_running_cell(str(error))
            raise error
