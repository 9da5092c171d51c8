"""One kernel's process, from its start to the reason for its exit."""

import asyncio
import logging
import signal
from collections.abc import Mapping, Sequence

from ...aio import Interrupted, run_until
from ...errors import SandboxError
from ...planning import Plan, start_timeout
from ...text import TailBuffer
from ..box import exits
from ..box.connection import AgentConnection, PrestartMode, Process
from ..box.exits import ExitReason
from ..relay import GuestKernel

log = logging.getLogger(__name__)

_SUBJECT = "The kernel"


def exit_reason_of(kernel: GuestKernel) -> ExitReason:
    """Return the reason why a kernel has gone. A kernel that was closed while it ran was stopped on request."""
    return kernel.exit_reason or kernel.connection.exit_reason or exits.on_request(_SUBJECT)


async def ignore(*_: object) -> None:
    pass


class KernelProcess:
    """Starts one kernel in a box, and watches its process."""

    def __init__(self, connection: AgentConnection, plan: Plan, slot: int = 0) -> None:
        """Kernels that share a box each need a `slot` of their own."""
        self.connection = connection
        self.plan = plan
        self.kernel = GuestKernel(connection, plan.kernel.transport, slot)
        self.kernel.on_message = ignore
        self.kernel.on_notice = lambda text: None
        self.exited: asyncio.Future[int] = asyncio.Future()
        """The exit status, or minus the signal's number. It is cancelled by `close`."""
        self._output = TailBuffer()

    @property
    def exit_reason(self) -> ExitReason | None:
        """Why the kernel ended. It is set before `exited` is, and stays None if `close` came first."""
        return self.kernel.exit_reason

    @property
    def is_alive(self) -> bool:
        return self.connection.alive and not self.exited.done()

    async def start(
        self, arguments: Sequence[str], session: str | None, env: Mapping[str, str], prestart: PrestartMode = None
    ) -> None:
        """Start the kernel, and return once it answers. Raise SandboxError if it exits or times out first."""
        process = await self.kernel.start(self.plan, arguments, session, env, prestart)
        self.exited = asyncio.create_task(self._wait_for_exit(process))
        try:
            async with start_timeout(self.plan):
                await run_until(self._connect(), asyncio.shield(self.exited))
        except Interrupted:
            raise self._start_error(self.exited.result()) from None

    def close(self) -> None:
        """Kill the kernel and close the connections to it."""
        self.exited.cancel()
        self.kernel.close()
        if self.kernel.process:
            self.kernel.process.close()

    async def free_memory(self) -> None:
        """Stop the box if the kernel ran out of memory: files in /tmp count, and would starve the next kernel too."""
        if self.exit_reason and self.exit_reason.cause == "memory":
            await self.connection.stop(exits.box_out_of_memory(self.connection.limits.memory, "its kernel"))

    async def _wait_for_exit(self, process: Process) -> int:
        async def keep(kind: int, data: bytes) -> None:
            self._output.add(data)

        try:
            code = await process.follow(keep)
        except SandboxError:
            if self.connection.alive:
                raise
            self.kernel.exit_reason = self.connection.exit_reason
            return -signal.SIGKILL
        reason = exits.on_request(_SUBJECT) if self.kernel.killed else await process.explain(_SUBJECT, code)
        limit = self.connection.limits.memory
        if reason.cause == "memory" and self.plan.settings.limit_ceilings.get("memory") == limit:
            reason = exits.out_of_memory(_SUBJECT, limit, is_ceiling=True)
        log.debug("A kernel exited with status %d (%s)", code, reason.cause)
        self.kernel.exit_reason = reason
        return code

    async def _connect(self) -> None:
        """Connect to the kernel. A broken connection means that it is dying, so wait for its exit to say why."""
        try:
            await self.kernel.connect()
        except (SandboxError, EOFError, OSError):
            await asyncio.wait([self.exited])
            raise asyncio.CancelledError from None

    def _start_error(self, code: int) -> SandboxError:
        if not self.connection.alive and (reason := self.connection.exit_reason):
            return SandboxError("kernel_failed", f"The kernel did not finish starting. {reason.message}", reason.hint)
        output = self._output.text()
        image = self.plan.box.spec.image
        hint = "Correct that and start the kernel again."
        if "No module named" in output and "ipykernel" in output:
            where = f"the image {image}" if image else "that Python environment"
            hint = f"Install ipykernel in {where} (pip install ipykernel), or choose another `image` in sandbox.toml."
        elif self.exit_reason and self.exit_reason.cause != "exit":
            hint = str(self.exit_reason)
        message = f"The kernel exited with status {code} as it started"
        message += f":\n{output.rstrip()}" if output.strip() else ", and printed nothing."
        return SandboxError("kernel_failed", message, hint)
