"""One kernel's process, from its start to the cause of its death."""

import asyncio
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...errors import SandboxError
from ...planning import Plan, start_timeout
from ...text import TailBuffer
from ..box import exits
from ..box.connection import AgentConnection, PrestartMode, Process
from ..box.exits import ExitReason
from ..relay import GuestKernel

_SUBJECT = "The kernel"


def ending_of(kernel: GuestKernel) -> ExitReason:
    """Say why a kernel has gone. One that was closed while it ran was stopped on request."""
    return kernel.ending or kernel.link.ending or exits.on_request(_SUBJECT)


async def ignore(*_: object) -> None:
    pass


class KernelProcess:
    def __init__(self, link: AgentConnection, plan: Plan, slot: int = 0) -> None:
        """Kernels that share a box each need a `slot` of their own."""
        self.link, self.plan = link, plan
        self.kernel = GuestKernel(link, plan.kernel.transport, slot)
        self.kernel.on_message, self.kernel.on_notice = ignore, lambda text: None
        self.exited: asyncio.Future[int] = asyncio.Future()
        self._output = TailBuffer()
        self._process: Process | None = None

    @property
    def ending(self) -> ExitReason | None:
        """Why it ended. It is set before `exited` is, and stays None if `close` came first."""
        return self.kernel.ending

    async def start(
        self, arguments: Sequence[str], session: str | None, env: Mapping[str, str], spare: PrestartMode = None
    ) -> None:
        """Returns once it answers."""
        plan = replace(self.plan, kernel=replace(self.plan.kernel, env={**self.plan.kernel.env, **env}))
        self._process = await self.kernel.start(plan, arguments, session, spare)
        self.exited = asyncio.create_task(self._until_exit(self._process))
        try:
            async with start_timeout(plan):
                await run_until(self._connect(), asyncio.shield(self.exited))
        except Interrupted:
            raise self._failed_start(self.exited.result()) from None

    def close(self) -> None:
        """Kills it."""
        self.exited.cancel()
        self.kernel.close()
        if self._process:
            self._process.close()

    async def free_memory(self) -> None:
        """Stop the box if the kernel ran out of memory: files in /tmp count, and would starve the next kernel too."""
        if self.ending and self.ending.cause == "memory":
            self.link.end_with(exits.box_out_of_memory(self.link.limits.memory, "its kernel"))
            await self.link.stop()

    async def _until_exit(self, process: Process) -> int:
        async def keep(kind: int, data: bytes) -> None:
            self._output.add(data)

        try:
            code = await process.follow(keep)
        except SandboxError as error:
            if self.link.alive:
                raise
            self._output.add(f"\n{error.message}".encode())
            self.kernel.ending = self.link.ending
            return -signal.SIGKILL
        ending = exits.on_request(_SUBJECT) if self.kernel.killed else await process.explain(_SUBJECT, code)
        limit = self.link.limits.memory
        if ending.cause == "memory" and self.plan.settings.limit_ceilings.get("memory") == limit:
            ending = exits.out_of_memory(_SUBJECT, limit, is_ceiling=True)
        self.kernel.ending = ending
        return code

    async def _connect(self) -> None:
        """A broken connection means that the kernel is dying, and its exit will say why."""
        try:
            await self.kernel.connect()
        except (SandboxError, EOFError, OSError):
            await asyncio.wait([self.exited])
            raise asyncio.CancelledError from None

    def _failed_start(self, code: int) -> SandboxError:
        said, image = self._output.text(), self.plan.box.spec.image
        hint = "Correct that and start the kernel again."
        if "No module named" in said and "ipykernel" in said:
            where = f"the image {image}" if image else "that Python environment"
            hint = f"Install ipykernel in {where} (pip install ipykernel), or choose another `image` in sandbox.toml."
        elif self.ending and self.ending.cause != "exit":
            hint = str(self.ending)
        message = f"The kernel exited with status {code} as it started:\n{said}".strip()
        return SandboxError("kernel_failed", message, hint)
