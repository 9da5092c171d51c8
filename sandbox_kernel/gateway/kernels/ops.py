"""Running the kernel that Jupyter asked for."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Iterator

from ...api import kernels as k
from ...api import messages as m
from ...api.kernels import RUN_KERNEL, SIGNAL_KERNEL, KernelExit, RunKernel, SignalKernel
from ...api.lifecycle import WARM, CreateSandbox, KeepWarm
from ...errors import SandboxError
from ..call import Call, pair
from ..sandbox.sandbox import Sandbox
from .notebook import NotebookKernel
from .process import KernelProcess

_KILL_GRACE = 2


async def run(call: Call, request: RunKernel) -> KernelExit:
    """Emits `ready` once the kernel answers, and returns when it has exited. Hanging up kills it."""
    sandbox, relay = call.sandbox, call.sandbox.relay
    link, plan = await sandbox.running(call.progress)
    await relay.listen(request.sockets, call.gateway.places.runtime)
    _limit_life(call, plan.settings.profile.kernel_lifetime)
    relay.screen.configure(plan.settings.profile.outputs)
    for notice in request.notices:
        relay.notify(notice)
    if plan.settings_error:
        relay.notify(f"The kernel restarted on the last settings that worked. {plan.settings_error}")
    resumed = sandbox.layer.resume(0) if plan.kernel.is_ipython else {}
    spare, is_early = None, not resumed and sandbox.standby.may_serve(link, plan, request.arguments)
    if is_early:
        # Jupyter pauses after a start, for about as long as the spare takes. What comes meanwhile waits for it.
        async with sandbox.changing, relay.expecting:
            await call.emit(m.Event(ready=True))
            spare = await sandbox.standby.take(link, plan, request.arguments, request.session_name)
    else:
        sandbox.standby.drop()
    notebook = sandbox.notebook = NotebookKernel(relay, request, spare or KernelProcess(link, plan))
    with relay.serving(notebook.launch.kernel), _telling_of_removal(sandbox):
        try:
            if not spare:
                with sandbox.layer.as_suspect():
                    await notebook.launch.start(request.arguments, request.session_name, resumed)
            if not is_early:
                await call.emit(m.Event(ready=True))
            sandbox.standby.review_soon()
            code = await notebook.until_exit()
            await notebook.launch.kernel.drain()
            ending = None if notebook.launch.kernel.killed or sandbox.ending else notebook.launch.ending
            if ending:
                await notebook.launch.free_memory()
                sandbox.record_kernel_end(ending, "notebook")
                if relay.is_busy:
                    relay.notify(str(ending))
        finally:
            sandbox.notebook = None
            notebook.launch.close()
    if ending:  # under the next cell too, since running the last one again would clear its outputs
        relay.withdraw(str(ending))  # it may have found no cell to go under
        relay.notify(f"This kernel is new, so the earlier variables have gone. {ending}")
    return KernelExit(code)


def _limit_life(call: Call, lifetime: float | None) -> None:
    """A restart adds only what the setting has grown by, since a guest can bring one about by crashing."""
    sandbox = call.sandbox
    if lifetime != (earlier := sandbox.kernel_lifetime):
        spent = earlier - (sandbox.expires - time.time()) if earlier and sandbox.expires else 0
        sandbox.kernel_lifetime = lifetime
        call.gateway.expiries.after(sandbox, lifetime and lifetime - spent)


@contextlib.contextmanager
def _telling_of_removal(sandbox: Sandbox) -> Iterator[None]:
    """If the sandbox is removed under its kernel, fail the running cell and the call with the cause."""
    try:
        yield
    except SandboxError:
        if not (sandbox.ending and sandbox.ending.cause == "lifetime"):
            raise
    if ending := sandbox.ending:
        error = SandboxError("kernel_failed", ending.message, ending.hint if ending.cause == "lifetime" else "")
        sandbox.relay.give_up_cell(str(error))
        raise error


async def keep_warm(call: Call, request: KeepWarm) -> m.Nothing:
    """An engine that must know the folder gets the one that was used last."""
    folder = await asyncio.to_thread(call.gateway.marks.latest_within, request.root)
    like = CreateSandbox(
        caller=request.caller, profile=request.profile, program=request.program, workspace=folder, kernel_id="any"
    )
    with call.gateway.pool.holding(like):
        await call.gateway.stopping.wait()
    return m.Nothing()


async def send_signal(call: Call, request: SignalKernel) -> m.Nothing:
    """Does nothing if no kernel is up. A kill takes effect even if the guest's agent ignores it."""
    kernel = await call.sandbox.relay.expected_kernel()
    if kernel and (kernel.ready.is_set() or request.signal != signal.SIGINT):
        call.sandbox.checkpoints.interrupted.set()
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


async def release_sockets(call: Call, request: m.Addressed) -> m.Nothing:
    """Let the provisioner answer Jupyter itself, after a restart that failed."""
    relay = call.sandbox.relay
    if kernel := await relay.expected_kernel():
        await kernel.gone.wait()
    await relay.stop_listening()
    return m.Nothing()


async def move_notebook(call: Call, request: k.MoveNotebook) -> m.Nothing:
    await call.sandbox.moves.note_notebook_moved(request.folder)
    return m.Nothing()


HANDLERS = [
    pair(WARM, keep_warm),
    pair(RUN_KERNEL, run),
    pair(SIGNAL_KERNEL, send_signal),
    pair(k.RELEASE_SOCKETS, release_sockets),
    pair(k.MOVE_NOTEBOOK, move_notebook),
]
