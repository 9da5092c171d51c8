"""Running the kernel that Jupyter asked for."""

import asyncio
import signal

from ...api import messages as m
from ..running import Launch, Notebook
from .call import Call

_KILL_GRACE = 2


async def run(call: Call, request: m.RunKernel) -> m.KernelExit:
    """Emits `ready` once the kernel answers, and returns when it has exited. Hanging up kills it."""
    sandbox, relay = call.sandbox, call.sandbox.relay
    link, plan = await sandbox.running(call.progress)
    await relay.listen(request.sockets, call.gateway.places.runtime)
    relay.screen.configure(plan.settings.profile.outputs)
    for notice in request.notices:
        relay.notify(notice)
    resumed = sandbox.layer.resume(0) if plan.kernel.is_ipython else {}
    spare, is_early = None, not resumed and sandbox.standby.may_serve(link, plan, request.arguments)
    if is_early:
        # Jupyter pauses after a start, for about as long as the spare takes. What comes meanwhile waits for it.
        async with sandbox.changing, relay.expecting:
            await call.emit(m.Event(ready=True))
            spare = await sandbox.standby.take(link, plan, request.arguments, request.session_name)
    else:
        sandbox.standby.drop()
    notebook = sandbox.notebook = Notebook(relay, request, spare or Launch(link, plan))
    with relay.serving(notebook.launch.kernel):
        try:
            if not spare:
                await notebook.launch.start(request.arguments, request.session_name, resumed)
            if not is_early:
                await call.emit(m.Event(ready=True))
            sandbox.standby.review_soon()
            code = await notebook.until_exit()
            await notebook.launch.kernel.drain()
            if not notebook.launch.kernel.killed and (cause := await notebook.launch.cause_of_death(code)):
                relay.notify(cause)
        finally:
            sandbox.notebook = None
            notebook.launch.close()
    return m.KernelExit(code)


async def keep_warm(call: Call, request: m.Warm) -> m.Nothing:
    """An engine that must know the folder gets the one that was used last."""
    folder = await asyncio.to_thread(call.gateway.marks.latest_within, request.root)
    like = m.Create(
        caller=request.caller, profile=request.profile, program=request.program, workspace=folder, kernel_id="any"
    )
    with call.gateway.pool.holding(like):
        await call.gateway.stopping.wait()
    return m.Nothing()


async def send_signal(call: Call, request: m.SignalKernel) -> m.Nothing:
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
