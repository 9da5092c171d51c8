"""One kernel's process, from its start to the cause of its death."""

import asyncio
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...errors import SandboxError
from ...text import Tail, format_size
from ..link import Link, Process, Spareness
from ..planning import Plan, start_timeout
from ..relay import GuestKernel
from ..tasks import Interrupted, unless

WIPED = "it was wiped"


async def ignore(*_: object) -> None:
    pass


class Launch:
    def __init__(self, link: Link, plan: Plan) -> None:
        self.link, self.plan = link, plan
        self.kernel = GuestKernel(link, plan.kernel.transport)
        self.kernel.on_message, self.kernel.on_notice = ignore, lambda text: None
        self.exited: asyncio.Future[int] = asyncio.Future()
        self._output = Tail()
        self._process: Process | None = None

    async def start(
        self, arguments: Sequence[str], session: str | None, env: Mapping[str, str], spare: Spareness = None
    ) -> None:
        """Returns once it answers."""
        plan = replace(self.plan, kernel=replace(self.plan.kernel, env={**self.plan.kernel.env, **env}))
        self._process = await self.kernel.start(plan, arguments, session, spare)
        self.exited = asyncio.create_task(self._until_exit(self._process))
        try:
            async with start_timeout(plan):
                await unless(self._connect(), asyncio.shield(self.exited))
        except Interrupted:
            raise await self._failed_start(self.exited.result()) from None

    def close(self) -> None:
        """Kills it."""
        self.exited.cancel()
        self.kernel.close()
        if self._process:
            self._process.close()

    async def cause_of_death(self, code: int) -> str | None:
        link = self.link
        if code == -signal.SIGKILL and await link.ran_out_of_memory():
            # Files in /tmp count as memory, and would starve the next kernel too.
            await link.stop()
            is_most = self.plan.settings.limit_ceilings.get("memory") == link.limits.memory
            fix = "To raise it, set `memory` in sandbox.toml and restart the kernel."
            fix = "That is all that the ceiling allows." if is_most else fix
            return f"The kernel ran out of memory: the sandbox's limit is {format_size(link.limits.memory)}. {fix}"
        if link.fault == WIPED:
            return "The sandbox was reset: what was installed has gone, and the kernel is new."
        return None if link.alive else f"{link.lost().message} Its files and installed packages are kept."

    async def _until_exit(self, process: Process) -> int:
        async def keep(kind: int, data: bytes) -> None:
            self._output.add(data)

        try:
            return await process.follow(keep)
        except SandboxError as error:
            if self.link.alive:
                raise
            self._output.add(f"\n{error.message}".encode())
            return -signal.SIGKILL

    async def _connect(self) -> None:
        """A broken connection means that the kernel is dying, and its exit will say why."""
        try:
            await self.kernel.connect()
        except (SandboxError, EOFError, OSError):
            await asyncio.wait([self.exited])
            raise asyncio.CancelledError from None

    async def _failed_start(self, code: int) -> SandboxError:
        said, image = self._output.text(), self.plan.box.spec.image
        hint = "Correct that and start the kernel again."
        if "No module named" in said and "ipykernel" in said:
            where = f"the image {image}" if image else "that Python environment"
            hint = f"Install ipykernel in {where} (pip install ipykernel), or choose another `image` in sandbox.toml."
        elif code == -signal.SIGKILL:
            hint = await self.cause_of_death(code) or hint
        message = f"The kernel exited with status {code} as it started:\n{said}".strip()
        return SandboxError("kernel_failed", message, hint)
