"""The operations that run, signal and warm up the kernel that Jupyter asks for."""

import asyncio
import functools
import logging
import signal

from ...api import kernels as k
from ...api import messages as m
from ...api.kernels import RUN_KERNEL, SIGNAL_KERNEL, KernelExit, RunKernel, SignalKernel
from ...api.lifecycle import WARM, CreateSandbox, KeepWarm
from ...errors import SandboxError
from ..box import exits
from ..call import Call, pair
from ..lifecycle.lifetime import Lifetime
from ..lifecycle.moves import MoveFollower
from ..snapshots.checkpoints import Checkpoints
from .notebook import Kernels

_KILL_GRACE = 2

log = logging.getLogger(__name__)


async def run(call: Call, request: RunKernel) -> KernelExit:
    """Run the notebook's kernel until it exits, and emit `ready` once Jupyter may send it requests.

    Hanging up kills the kernel.
    """
    sandbox = call.sandbox
    box = await sandbox.ensure_running(call.progress)
    await sandbox.relay.listen(request.sockets, call.gateway.runtime_paths.runtime, request.is_restart)
    log.debug("The relay listens for Jupyter, and the notebook's kernel is next")
    sandbox.feature(Lifetime).use_kernel_lifetime(box.plan.settings.profile.kernel_lifetime)
    for notice in request.notices:
        sandbox.notices.show(notice)
    if box.plan.settings_error:
        sandbox.notices.show(f"The kernel restarted on the last settings that worked. {box.plan.settings_error}")
    on_ready = functools.partial(call.emit, m.Event(ready=True))
    while True:
        try:
            return KernelExit(await sandbox.feature(Kernels).run_notebook(box, request, on_ready))
        except SandboxError:
            if sandbox.is_ending or box.exit_reason not in (exits.BOX_REPLACED, exits.BOX_WIPED):
                raise
        log.debug("The box was replaced while the kernel started, so the kernel starts in the new box")
        box = await sandbox.ensure_running(call.progress)


async def keep_warm(call: Call, request: KeepWarm) -> m.Nothing:
    """Keep warm boxes for a profile until the caller leaves.

    An engine that must know the workspace in advance gets the folder that was used last.
    """
    folder = await asyncio.to_thread(call.gateway.write_history.latest_within, request.root)
    template = CreateSandbox(
        caller=request.caller, profile=request.profile, program=request.program, workspace=folder, kernel_id="any"
    )
    with call.gateway.pool.holding(template):
        await call.gateway.stopping.wait()
    return m.Nothing()


async def send_signal(call: Call, request: SignalKernel) -> m.Nothing:
    """Send a signal to the notebook's kernel, if there is one. A kill works even if the guest agent ignores it."""
    kernel = await call.sandbox.relay.expected_kernel()
    if request.signal == signal.SIGINT:
        call.sandbox.relay.note_interrupt()
    if kernel and (kernel.ready.is_set() or request.signal != signal.SIGINT):
        call.sandbox.feature(Checkpoints).interrupted.set()
        kernel.killed |= request.signal == signal.SIGKILL
        try:
            async with asyncio.timeout(_KILL_GRACE):
                await kernel.signal(request.signal)
                if request.signal == signal.SIGKILL:
                    await kernel.gone.wait()
        except TimeoutError:
            if request.signal == signal.SIGKILL:
                await kernel.connection.stop()
    return m.Nothing()


async def release_sockets(call: Call, request: m.Addressed) -> m.Nothing:
    """Let the provisioner answer Jupyter itself, after a restart that failed."""
    relay = call.sandbox.relay
    if kernel := await relay.expected_kernel():
        await kernel.gone.wait()
    await relay.stop_listening()
    return m.Nothing()


async def move_notebook(call: Call, request: k.MoveNotebook) -> m.Nothing:
    await call.sandbox.feature(MoveFollower).note_notebook_moved(request.folder)
    return m.Nothing()


HANDLERS = [
    pair(WARM, keep_warm),
    pair(RUN_KERNEL, run),
    pair(SIGNAL_KERNEL, send_signal),
    pair(k.RELEASE_SOCKETS, release_sockets),
    pair(k.MOVE_NOTEBOOK, move_notebook),
]
