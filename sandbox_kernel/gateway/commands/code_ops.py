"""The `run-code` operation, which runs code in a kernel that keeps its variables between calls."""

import asyncio
import logging

from ...api.kernels import RUN_CODE, CodeResult, RunCode
from ...errors import SandboxError
from ..box import exits
from ..call import Call, pair
from ..kernels.notebook import Kernels
from ..kernels.result import ExecutionResult
from ..relay import GuestKernel
from . import ops

log = logging.getLogger(__name__)

_SUBJECT = "The code"


async def run(call: Call, request: RunCode) -> CodeResult:
    limit = ops.seconds(request.timeout)
    sandbox = call.sandbox
    is_python = request.language == "python"
    box = await sandbox.ensure_running(call.progress)
    await sandbox.before_command(box)
    connection = box.connection
    plan = box.plan
    notebook = _notebook_kernel(call, request, is_ipython=plan.kernel.is_ipython)
    kernels = sandbox.feature(Kernels).code
    log.debug("Running %s in %s", request.language, "the notebook's kernel" if notebook else "its own kernel")
    if notebook is None:
        await kernels.prepare(connection, plan, is_python)
    record = ops.begin(call, "code", request.code)
    result = ExecutionResult()

    async def work() -> None:
        """Run the code. This is a separate task, since the kernel must become idle even if the caller has gone."""
        try:
            if notebook:
                await kernels.run_in_notebook(sandbox.relay, notebook, request.code, result, record.stop_requested)
            else:
                await kernels.run(connection, plan, is_python, request.code, result, record.stop_requested)
        except SandboxError as error:
            result.fail("KernelDied", error.message)
        if connection.alive:
            stopped = exits.on_request(_SUBJECT) if record.stop_requested.is_set() else None
            record.end(result.exit_reason or stopped, 1 if result.error else 0)

    task = connection.tasks.spawn(work())
    task.add_done_callback(lambda _: record.end(connection.exit_reason))
    with ops.collecting_notices(call, live=False) as notices:
        try:
            done, _ = await asyncio.wait([task], timeout=limit)
            if not done:
                record.end(exits.timed_out(_SUBJECT, limit or 0), ops.TIMED_OUT)
        finally:
            record.stop_requested.set()
            sandbox.touch()
            call.record("executed", language=request.language, code=record.run.command)
        await asyncio.wait([task])
    if record.run.state == "lost" or task.cancelled():
        raise connection.lost()
    notices += result.notices
    if result.collector.dropped:
        notices.append(f"{result.collector.dropped} outputs were left out: a result holds 100, and 32 MiB.")
    if record.run.state != "exited" and not result.error:
        result.fail("Interrupted", "The code was stopped before it had finished, or before it began.")
    return CodeResult(
        stdout=result.streams["stdout"].text(),
        stderr=result.streams["stderr"].text(),
        text=result.text,
        outputs=result.collector.outputs,
        error=result.error,
        duration=record.run.duration,
        timed_out=record.run.state == "timed out",
        cause=record.run.cause,
        notices=notices,
    )


def _notebook_kernel(call: Call, request: RunCode, is_ipython: bool) -> GuestKernel | None:
    """Return the notebook's kernel if the code should run there.

    A guest's call never does, since its own cell would wait for it for ever.
    """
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
