"""Jobs: commands that run in the background. A job ends with its box, and is never started again."""

import asyncio
import contextlib
import logging
import signal
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...api import commands as c
from ...api import messages as m
from ...errors import SandboxError
from ...policy import values
from ...policy.values import argument
from ...text import HeadTailBuffer
from ..box import exits
from ..box.connection import AgentConnection, Process
from ..call import Call, pair
from ..sandbox.sandbox import Sandbox
from . import ops
from .history import RunHistory, RunRecord

log = logging.getLogger(__name__)

_STOP_SECONDS = 3
_OUTPUT_PAUSE = 0.002
"""Seconds to pause after each piece of output, so that a job which only prints cannot keep the gateway busy."""


async def start(call: Call, request: c.StartJob) -> c.Run:
    if request.name is not None and argument("name", values.name, request.name).isdigit():
        raise SandboxError("bad_request", "A job's name cannot be a number.", "Put a letter in it.")
    connection, command = await ops.prepare(call, request)
    job = ops.begin(call, "job", ops.as_text(request.command), request.name)
    try:
        process = await connection.run(replace(command, kill_group=True, says_started=True))
        job.process = process
        await process.started()
    except BaseException:
        if job.process:
            job.process.close()
        ops.record_failed_start(job, connection)
        raise

    def ended(_: object) -> None:
        if connection.exit_reason and not job.ended.is_set():
            _log_notice(job, connection.exit_reason.message)
            job.end(connection.exit_reason)
        call.sandbox.record("job-ended", job=job.run.id, **job.details)

    connection.tasks.spawn(_follow(call.sandbox, connection, job, process)).add_done_callback(ended)
    call.record("command-run", command=job.run.command, state="running", job=job.run.id)
    return job.describe()


async def list_all(call: Call, request: m.Addressed) -> c.Runs:
    return c.Runs([job.describe() for job in call.sandbox.feature(RunHistory).current])


async def logs(call: Call, request: c.Logs) -> c.JobLog:
    """Return or stream a job's output. With `follow`, go on until the job ends or the timeout passes."""
    job = call.sandbox.feature(RunHistory).job(str(request.job))
    limit = ops.seconds(request.timeout)
    kept = HeadTailBuffer(ops.MAX_OUTPUT * 2)
    data = job.output_since(0)
    position = job.written
    if request.tail is not None:
        data = b"".join(data.splitlines(keepends=True)[-request.tail :] if request.tail else ())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit):
            while True:
                if not request.stream:
                    kept.add(data)
                elif data:
                    await call.emit(m.Event(stdout=data))
                if not request.follow or (job.ended.is_set() and position == job.written):
                    break
                if position == job.written:
                    await job.changed.wait()
                data = job.output_since(position)
                position = job.written
    return c.JobLog(job.describe(), kept.text())


async def kill(call: Call, request: c.Kill) -> c.Run:
    """Send a signal to a job. After TERM or KILL, a job that is still running a few seconds later is killed."""
    job = call.sandbox.feature(RunHistory).job(str(request.job))
    if job.process and not job.ended.is_set():
        log.debug("Sending %s to job %d", request.signal, job.run.id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS if request.signal in ("TERM", "KILL") else 0.2):
                job.signals_sent.add(exits.SIGNALS[request.signal])
                await job.process.signal(exits.SIGNALS[request.signal])
                await job.ended.wait()
        if request.signal in ("TERM", "KILL"):
            job.stop_requested.set()
            await job.ended.wait()
        call.record("terminated", runs=[job.run.id], signal=request.signal)
    return job.describe()


def _log_notice(job: RunRecord, text: str) -> None:
    job.add_output(f"[sandbox] {text}\n".encode())


async def _follow(sandbox: Sandbox, connection: AgentConnection, job: RunRecord, process: Process) -> None:
    """Keep a job's output until it ends, and record why it did. If its box ends first, `start` records that."""

    async def add_output(kind: int, data: bytes) -> None:
        job.add_output(data)
        await asyncio.sleep(_OUTPUT_PAUSE)

    with contextlib.closing(process):
        try:
            await process.feed(b"")
            code = await run_until(process.follow(add_output), job.stop_requested.wait())
        except Interrupted:
            code = -signal.SIGKILL
        except SandboxError as error:
            if connection.alive:
                _log_notice(job, error.message)
                job.end(exits.ExitReason("stopped", error.message))
            return
    subject = f"The job {job.run.name or job.run.id}"
    if code < 0 and (job.stop_requested.is_set() or -code in job.signals_sent):
        exit_reason = exits.on_request(subject)
    else:
        exit_reason = await process.explain(subject, code)
    if exit_reason.cause != "memory" and await process.outlived_a_memory_kill(code):
        _log_notice(job, exits.lost_a_process(connection.limits.memory))
    if exit_reason.cause not in ("exit", "requested"):
        _log_notice(job, str(exit_reason))
        if sandbox.relay.kernel:
            sandbox.notices.show(str(exit_reason))
    job.end(exit_reason, ops.status_of(code))


HANDLERS = [pair(c.BG, start), pair(c.PS, list_all), pair(c.LOGS, logs), pair(c.KILL, kill)]
