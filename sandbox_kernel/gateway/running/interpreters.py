"""The kernels that `run-code` uses. Each starts when first needed, and ends with its box."""

import asyncio
import contextlib
import itertools
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...errors import SandboxError
from ...text import Tail
from ..link import Link
from ..planning import Plan, python_kernel
from ..relay import GuestKernel, Message, Relay
from ..tasks import Interrupted, first, unless
from . import deno
from .launch import Launch, ignore
from .outcome import Outcome, cell

GRACE = 3
"""How long code has to obey an interrupt."""

_LOST = "The kernel's variables have gone, and the next call starts another."


class Interpreters:
    def __init__(
        self, resume: Callable[[], dict[str, str]], spare: Callable[[Link, Plan], Awaitable[Launch | None]]
    ) -> None:
        """`resume` gives the variables for a Python kernel that is about to start, and `spare` one that has."""
        self._resume, self._spare = resume, spare
        self._kernels: dict[bool, GuestKernel] = {}
        self._turns: defaultdict[bool, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slots = itertools.cycle(range(1, 5))  # a kernel that was just killed may still hold its ports

    async def prepare(self, link: Link, plan: Plan, is_python: bool) -> None:
        """So that a kernel's start is not counted against the code's timeout."""
        if not self._turns[is_python].locked():
            async with self._turns[is_python]:
                await self._kernel(link, plan, is_python)

    async def run(
        self, link: Link, plan: Plan, is_python: bool, code: str, outcome: Outcome, unwanted: asyncio.Event
    ) -> None:
        """Returns when the kernel is free again."""
        request, fence = cell(code), deno.Fence()
        closing = cell(fence.code)

        async def on_message(channel: str, message: Message) -> None:
            parent = message.parent.get("msg_id")
            if parent not in (request.header["msg_id"], closing.header["msg_id"]):
                return
            is_reply, is_own = message.type == "execute_reply", parent == request.header["msg_id"]
            if is_python:
                outcome.add(message)
            elif fence.is_marker(message) or (is_reply and not is_own and message.content.get("status") != "ok"):
                outcome.end_outputs()
            elif message.type != "status" and (is_own or not is_reply):
                outcome.add(message)
                if is_reply:
                    await kernel.send("shell", closing)

        try:
            await unless(self._turns[is_python].acquire(), unwanted.wait())
        except Interrupted:
            return
        try:
            kernel = await self._kernel(link, plan, is_python)
            kernel.on_message = on_message
            if unwanted.is_set():
                return
            await kernel.send("shell", request)
            if not await _see_through(kernel, outcome, unwanted, by_signal=is_python):
                await kernel.signal(signal.SIGKILL)
                kernel.close()
                outcome.fail("KernelKilled", f"The code did not stop when it was interrupted. {_LOST}")
        finally:
            self._turns[is_python].release()

    @staticmethod
    async def run_in_notebook(
        relay: Relay, kernel: GuestKernel, code: str, outcome: Outcome, unwanted: asyncio.Event
    ) -> None:
        """In turn with the notebook's cells. That kernel is the user's, so it is never killed."""
        request = cell(code)
        with relay.running_aside(request, outcome.add):
            await first(outcome.is_over, kernel.gone, unwanted)
            if relay.is_running(request) or kernel.gone.is_set():
                await _see_through(kernel, outcome, unwanted, by_signal=True)

    async def _kernel(self, link: Link, plan: Plan, is_python: bool) -> GuestKernel:
        kernel = self._kernels.get(is_python)
        if kernel is None or kernel.gone.is_set() or kernel.link is not link:
            kind = python_kernel() if is_python else deno.KERNEL
            resumed = self._resume() if is_python else {}
            if is_python and not resumed and (launch := await self._spare(link, replace(plan, kernel=kind))):
                launch.exited.add_done_callback(lambda _: launch.close())
                self._kernels[is_python] = launch.kernel
                return launch.kernel
            kind = replace(kind, env=kind.env | resumed) if is_python else kind
            kernel = self._kernels[is_python] = await _start(link, replace(plan, kernel=kind), next(self._slots))
            if not is_python:
                await kernel.send("shell", cell(deno.REQUIRE))
        return kernel


async def _see_through(kernel: GuestKernel, outcome: Outcome, unwanted: asyncio.Event, by_signal: bool) -> bool:
    """False if it goes on although it was interrupted."""
    await first(outcome.is_over, kernel.gone, unwanted)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GRACE):
            while not (outcome.is_over.is_set() or kernel.gone.is_set()):
                interrupt = Message.make("interrupt_request", {}, {})
                await (kernel.signal(signal.SIGINT) if by_signal else kernel.send("control", interrupt))
                with contextlib.suppress(TimeoutError):  # one that comes before the code has begun is ignored
                    await asyncio.wait_for(first(outcome.is_over, kernel.gone), 1)
    if kernel.gone.is_set() and not outcome.is_over.is_set():
        outcome.fail("KernelDied", f"The kernel died, as it does when it runs out of memory. {_LOST}")
    return outcome.is_over.is_set()


async def _start(link: Link, plan: Plan, slot: int) -> GuestKernel:
    async def keep(kind: int, data: bytes) -> None:
        said.add(data)

    async def live() -> None:
        with contextlib.closing(kernel), contextlib.closing(process):
            try:
                await process.follow(keep)
            except SandboxError as error:
                said.add(error.message.encode())

    kernel, said = GuestKernel(link, plan.kernel.transport, slot), Tail()
    kernel.on_message, kernel.on_notice = ignore, lambda text: None
    process = await kernel.start(plan)
    life = link.tasks.spawn(live())
    try:
        async with asyncio.timeout(plan.settings.profile.start_timeout):
            await unless(kernel.connect(), kernel.gone.wait())
    except (Interrupted, TimeoutError, EOFError, OSError, SandboxError):
        life.cancel()
        hint = (
            "Install Deno in the sandbox: `install pip deno`." if plan.kernel is deno.KERNEL else "It needs ipykernel."
        )
        raise SandboxError("kernel_failed", f"The kernel did not start. {said.text()}".strip(), hint) from None
    except BaseException:
        life.cancel()
        raise
    return kernel
