"""Running a kernel in a sandbox, and saying why it stopped."""

import asyncio
import contextlib
import signal

from ...api import messages as m
from ...errors import SandboxError
from ...policy.units import format_size
from ...text import Tail
from ..link import Link
from ..planning import Plan
from ..relay import GuestKernel
from ..sandbox import RESET, start_timeout
from ..tasks import Interrupted, unless
from .call import Call

_KILL_GRACE = 2


async def run(call: Call, request: m.RunKernel) -> m.KernelExit:
    """Emits `ready` once the kernel answers, and returns when it has exited. Hanging up kills it."""
    link, plan = await call.sandbox.running(call.progress)
    relay = call.sandbox.relay
    await relay.listen(request.sockets, call.gateway.places.runtime)
    relay.screen.configure(plan.settings.profile.outputs)
    for notice in request.notices:
        relay.notify(notice)
    kernel = GuestKernel(link, plan.kernel.transport)
    output = Tail()

    async def keep(kind: int, data: bytes) -> None:
        output.add(data)

    async def until_exit() -> int:
        try:
            return await process.follow(keep)
        except SandboxError as error:
            if link.alive:
                raise
            output.add(f"\n{error.message}".encode())
            return -signal.SIGKILL

    with (
        relay.serving(kernel),
        contextlib.closing(await kernel.start(plan, request.arguments, request.session_name)) as process,
    ):
        exited = asyncio.create_task(until_exit())
        try:
            with start_timeout(plan):
                async with asyncio.timeout(plan.settings.profile.start_timeout):
                    await unless(_connect(kernel, exited), asyncio.shield(exited))
        except Interrupted:
            raise await _failed_start(link, plan, exited.result(), output) from None
        else:
            await call.emit(m.Event(ready=True))
            code = await exited
        finally:
            exited.cancel()
        await kernel.drain()
        if not kernel.killed and (cause := await _cause_of_death(link, plan, code)):
            relay.notify(cause)
    return m.KernelExit(code)


async def send_signal(call: Call, request: m.SignalKernel) -> m.Nothing:
    """Does nothing if no kernel is up. A kill takes effect even if the guest's agent ignores it."""
    kernel = call.sandbox.relay.kernel
    if kernel and (kernel.ready.is_set() or request.signal != signal.SIGINT):
        kernel.killed |= request.signal == signal.SIGKILL
        try:
            async with asyncio.timeout(_KILL_GRACE):
                await kernel.signal(request.signal)
                if request.signal == signal.SIGKILL:
                    await kernel.gone.wait()
        except TimeoutError:
            if request.signal == signal.SIGKILL:
                await kernel.link.stop()
    return m.Nothing()


async def _connect(kernel: GuestKernel, exited: asyncio.Task[int]) -> None:
    """A broken connection means that the kernel is dying, and its exit will say why."""
    try:
        await kernel.connect()
    except (SandboxError, EOFError, OSError):
        await asyncio.wait([exited])
        raise asyncio.CancelledError from None


async def _cause_of_death(link: Link, plan: Plan, code: int) -> str | None:
    if code == -signal.SIGKILL and await link.ran_out_of_memory():
        # Files in /tmp count as memory, and would starve the next kernel too.
        await link.stop()
        return (
            f"The kernel ran out of memory: the sandbox's limit is {format_size(plan.box.spec.limits.memory)}. "
            "To raise it, set `memory` in sandbox.toml and restart the kernel."
        )
    if link.fault == RESET:
        return "The sandbox was reset: what was installed has gone, and the kernel is new."
    return None if link.alive else f"{link.lost().message} Its files and installed packages are kept."


async def _failed_start(link: Link, plan: Plan, code: int, output: Tail) -> SandboxError:
    said = output.text()
    hint = "Correct that and start the kernel again."
    if "No module named" in said and "ipykernel" in said:
        where = f"the image {plan.box.spec.image}" if plan.box.spec.image else "that Python environment"
        hint = f"Install ipykernel in {where} (pip install ipykernel), or choose another `image` in sandbox.toml."
    elif code == -signal.SIGKILL:
        hint = await _cause_of_death(link, plan, code) or hint
    return SandboxError("kernel_failed", f"The kernel exited with status {code} as it started:\n{said}".strip(), hint)
