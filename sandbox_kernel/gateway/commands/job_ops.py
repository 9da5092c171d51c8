"""Commands that run in the background. They end with their box, and are never started again."""

import asyncio
import contextlib
import signal
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...api import commands as c
from ...api import messages as m
from ...errors import SandboxError
from ...policy import values
from ...text import HeadTailBuffer
from ..box import exits
from ..box.connection import AgentConnection, Process
from ..call import Call, argument, pair
from ..sandbox.sandbox import Sandbox
from . import ops
from .history import RunHistory, RunRecord

_GRACE = 3
_PAUSE = 0.002
"""After each piece of output. Nobody waits for a job, so one that only prints must not keep the gateway busy."""


async def start(call: Call, request: c.StartJob) -> c.Run:
    if request.name is not None and argument("name", values.name, request.name).isdigit():
        raise SandboxError("bad_request", "A job's name cannot be a number.", "Put a letter in it.")
    connection, command = await ops.prepare(call, request)
    entry = call.sandbox.feature(RunHistory).begin(
        "job", ops.as_text(request.command), call.principal.label, request.name
    )
    try:
        process = entry.process = await connection.run(replace(command, kill_group=True, says_started=True))
        await process.started()
    except BaseException:
        if entry.process:
            entry.process.close()
        ops.end_unrun(entry, connection)
        raise

    def ended(_: object) -> None:
        if connection.exit_reason and not entry.ended.is_set():
            _log(entry, connection.exit_reason.message)
            entry.end(connection.exit_reason)
        call.sandbox.record("job-ended", job=entry.run.id, **entry.details)

    connection.tasks.spawn(_follow(call.sandbox, connection, entry, process)).add_done_callback(ended)
    call.record("command-run", command=entry.run.command, state="running", job=entry.run.id)
    return entry.describe()


async def list_all(call: Call, request: m.Addressed) -> c.Runs:
    return c.Runs([entry.describe() for entry in call.sandbox.feature(RunHistory).current])


async def logs(call: Call, request: c.Logs) -> c.JobLog:
    entry, limit, kept = (
        call.sandbox.feature(RunHistory).job(str(request.job)),
        ops.seconds(request.timeout),
        HeadTailBuffer(ops.MAX_OUTPUT * 2),
    )
    data, position = entry.since(0), entry.written
    if request.tail is not None:
        data = b"".join(data.splitlines(keepends=True)[-request.tail :] if request.tail else ())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit):
            while True:
                if not request.stream:
                    kept.add(data)
                elif data:
                    await call.emit(m.Event(stdout=data))
                if not request.follow or (entry.ended.is_set() and position == entry.written):
                    break
                if position == entry.written:
                    await entry.grown.wait()
                data, position = entry.since(position), entry.written
    return c.JobLog(entry.describe(), kept.text())


async def kill(call: Call, request: c.Kill) -> c.Run:
    entry = call.sandbox.feature(RunHistory).job(str(request.job))
    if entry.process and not entry.ended.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE if request.signal in ("TERM", "KILL") else 0.2):
                entry.signals_sent.add(exits.SIGNALS[request.signal])
                await entry.process.signal(exits.SIGNALS[request.signal])
                await entry.ended.wait()
        if request.signal in ("TERM", "KILL"):
            entry.unwanted.set()
            await entry.ended.wait()
        call.record("terminated", runs=[entry.run.id], signal=request.signal)
    return entry.describe()


def _log(entry: RunRecord, text: str) -> None:
    entry.keep(f"[sandbox] {text}\n".encode())


async def _follow(sandbox: Sandbox, connection: AgentConnection, entry: RunRecord, process: Process) -> None:
    """Keep a job's output until it ends, and then say why it did. One that is lost with its box is left open."""

    async def keep(kind: int, data: bytes) -> None:
        entry.keep(data)
        await asyncio.sleep(_PAUSE)

    with contextlib.closing(process):
        try:
            await process.feed(b"")
            code = await run_until(process.follow(keep), entry.unwanted.wait())
        except Interrupted:
            code = -signal.SIGKILL
        except SandboxError as error:
            if connection.alive:
                _log(entry, error.message)
                entry.end(exits.ExitReason("stopped", error.message))
            return
    subject = f"The job {entry.run.name or entry.run.id}"
    if code < 0 and (entry.unwanted.is_set() or -code in entry.signals_sent):
        ending = exits.on_request(subject)
    else:
        ending = await process.explain(subject, code)
    if ending.cause != "memory" and await process.outlived_a_memory_kill(code):
        _log(entry, exits.lost_a_process(connection.limits.memory))
    if ending.cause not in ("exit", "requested"):
        _log(entry, str(ending))
        if sandbox.relay.kernel:
            sandbox.notices.show(str(ending))
    entry.end(ending, ops.status_of(code))


HANDLERS = [pair(c.BG, start), pair(c.PS, list_all), pair(c.LOGS, logs), pair(c.KILL, kill)]
