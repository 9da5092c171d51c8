"""Running code in a kernel that keeps its state."""

import asyncio

from ...api.kernels import RUN_CODE, CodeResult, RunCode
from ...errors import SandboxError
from ..box import exits
from ..call import Call, pair
from ..kernels.notebook import Kernels
from ..kernels.result import ExecutionResult
from ..relay import GuestKernel
from . import ops
from .history import RunHistory

_SUBJECT = "The code"


async def run(call: Call, request: RunCode) -> CodeResult:
    limit, sandbox, is_python = ops.seconds(request.timeout), call.sandbox, request.language == "python"
    box = await sandbox.ensure_running(call.progress)
    await sandbox.before_command(box)
    connection, plan = box.connection, box.plan
    notebook = _notebook_kernel(call, request, is_ipython=plan.kernel.is_ipython)
    if notebook is None:
        await sandbox.feature(Kernels).code.prepare(connection, plan, is_python)
    entry, outcome = sandbox.feature(RunHistory).begin("code", request.code, call.principal.label), ExecutionResult()

    async def work() -> None:
        """Not the call's own task, since the kernel must be brought to rest even if the caller has gone."""
        try:
            if notebook:
                await sandbox.feature(Kernels).code.run_in_notebook(
                    sandbox.relay, notebook, request.code, outcome, entry.unwanted
                )
            else:
                await sandbox.feature(Kernels).code.run(
                    connection, plan, is_python, request.code, outcome, entry.unwanted
                )
        except SandboxError as error:
            outcome.fail("KernelDied", error.message)
        if connection.alive:
            stopped = exits.on_request(_SUBJECT) if entry.unwanted.is_set() else None
            entry.end(outcome.ending or stopped, int(bool(outcome.error)))

    working = connection.tasks.spawn(work())
    working.add_done_callback(lambda _: entry.end(connection.exit_reason))
    with ops.gathering_notices(call, live=False) as notices:
        try:
            if not (await asyncio.wait([working], timeout=limit))[0]:
                entry.end(exits.timed_out(_SUBJECT, limit or 0), ops.TIMED_OUT)
        finally:
            entry.unwanted.set()
            sandbox.touch()
            call.record("executed", language=request.language, code=entry.run.command)
        await asyncio.wait([working])
    if entry.run.state == "lost" or working.cancelled():
        raise connection.lost()
    notices += outcome.notices
    if outcome.shown.dropped:
        notices.append(f"{outcome.shown.dropped} outputs were left out: a result holds 100, and 32 MiB.")
    if entry.run.state != "exited" and not outcome.error:
        outcome.fail("Interrupted", "It was stopped before it had finished, or before its turn.")
    return CodeResult(
        stdout=outcome.streams["stdout"].text(),
        stderr=outcome.streams["stderr"].text(),
        text=outcome.text,
        outputs=outcome.shown.outputs,
        error=outcome.error,
        duration=entry.run.duration,
        timed_out=entry.run.state == "timed out",
        cause=entry.run.cause,
        notices=notices,
    )


def _notebook_kernel(call: Call, request: RunCode, is_ipython: bool) -> GuestKernel | None:
    """Never for a guest, whose own cell would wait for it."""
    fits = is_ipython and request.language == "python" and not call.principal.sandbox
    kernel = call.sandbox.relay.kernel if fits and request.kernel != "own" else None
    if kernel is None and request.kernel == "notebook":
        raise SandboxError(
            "bad_request",
            "There is no notebook's Python kernel to run this in.",
            'Leave `kernel` out, or make it "own".',
        )
    return kernel


HANDLERS = [pair(RUN_CODE, run)]
