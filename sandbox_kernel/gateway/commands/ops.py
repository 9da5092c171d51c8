"""The operations that run a command or code and wait for it, and the helpers that jobs, Git and installs share."""

import asyncio
import contextlib
import functools
import logging
import posixpath
import re
import shlex
import signal
from collections.abc import Iterator
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...api import commands as c
from ...api import messages as m
from ...api.kernels import RUN_CODE, CodeResult, RunCode
from ...errors import SandboxError
from ...planning.environment import PYTHON
from ...planning.etc import expand_home
from ...policy import values
from ...policy.values import argument, parse_duration
from ...text import HeadTailBuffer
from ...wire import records
from ..box import exits
from ..box.connection import AgentConnection, Command, Process
from ..call import Call, pair
from ..kernels.notebook import Kernels
from ..kernels.result import ExecutionResult
from ..network.network import Network
from ..relay import GuestKernel
from ..sandbox.notices import FOR_COMMANDS
from .history import RunHistory, RunRecord

log = logging.getLogger(__name__)

MAX_OUTPUT = 1 << 20
"""How much of stdout, and of stderr, is kept when they are not streamed."""
TIMED_OUT = 124
NOT_RUN = 125
SUBJECT = "The command"
_HANDSHAKE_GRACE = 1.0
_CODE_SUBJECT = "The code"
_MAX_WORD = 128 * 1024 - 1  # Linux's limit on one argument
# A command that a shell would pass on unchanged can run without one, unless it names one of the shell's built-ins.
_PLAIN = re.compile(r"[\w./+-]+( [\w./+=:,@%-]+)*", re.ASCII)
_BUILT_IN = {"echo", "printf", "pwd", "kill", "test", "time", "type", "command", "cd", "umask", "ulimit", "hash"}
_SCRIPT = 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"'
_SFTP = f"import sys; sys.path.append({records.BUNDLE!r}); from {records.PACKAGE}.guest.files.sftp import main; main()"


async def execute(call: Call, request: c.Exec) -> c.ExecResult:
    limit = seconds(request.timeout)
    connection, command = await prepare(call, request)
    record = begin(call, "exec", as_text(request.command))
    return await run_to_end(call, connection, command, request, record, limit)


async def shell(call: Call, request: c.Shell) -> c.ExecResult:
    """Run a command on a terminal. With no command, run the best shell that the guest has."""
    if not request.command:
        words = ["/bin/sh", "-c", c.EXEC_BEST_SHELL]
    elif len(request.command) == 1:
        words = ["/bin/sh", "-c", _SCRIPT, *request.command]
    else:
        words = request.command
    env = {**request.env, "TERM": request.term}
    run = c.Exec(command=words, cwd=request.cwd, env=env, stream=True, live_input=True)
    connection, command = await prepare(call, run)
    command = replace(command, terminal=(request.rows, request.columns))
    record = begin(call, "shell", shlex.join(request.command) or "shell")
    return await run_to_end(call, connection, command, run, record, None)


async def sftp(call: Call, request: m.Addressed) -> c.ExecResult:
    """Run the SFTP server in the guest, on the caller's input and output."""
    run = c.Exec(command=[PYTHON, "-I", "-S", "-c", _SFTP], stream=True, live_input=True)
    connection, command = await prepare(call, run)
    record = begin(call, "exec", "sftp")
    return await run_to_end(call, connection, command, run, record, None)


async def terminate(call: Call, request: m.Addressed) -> c.Runs:
    """Stop every run that is not a job, and wait briefly for them to end."""
    runs = [record for record in call.sandbox.feature(RunHistory).current if record.run.kind != "job"]
    for record in runs:
        record.stop_requested.set()
    with contextlib.suppress(TimeoutError):  # a guest's own call may be one of them
        async with asyncio.timeout(5):
            for record in runs:
                await record.ended.wait()
    if runs:
        call.record("terminated", runs=[record.run.id for record in runs])
    return c.Runs([record.describe() for record in runs])


async def history(call: Call, request: c.ListHistory) -> c.Runs:
    return c.Runs([record.describe() for record in call.sandbox.feature(RunHistory).history][-request.limit :])


async def prepare(call: Call, request: c.StartCommand) -> tuple[AgentConnection, Command]:
    """Check a request, make sure that the box is running, and return the command to run there."""
    *preferred, argv = argument("command", _argv, request.command)
    env = argument("env", values.environment, request.env)
    box = await call.sandbox.ensure_running(call.progress)
    await call.sandbox.before_command(box)
    plan = box.plan
    cwd = posixpath.join(plan.workspace.cwd, expand_home(request.cwd or ""))
    base_env = {**plan.env, "PWD": posixpath.normpath(cwd)}
    return box.connection, Command(argv, cwd, base_env, plan.path, own_env=env, preferred=preferred)


def begin(call: Call, kind: str, text: str, name: str | None = None) -> RunRecord:
    """Add a run to the history of the call's sandbox, under the caller's name."""
    return call.sandbox.feature(RunHistory).begin(kind, text, call.principal.label, name)


@contextlib.contextmanager
def collecting_notices(call: Call, live: bool) -> Iterator[list[str]]:
    """Collect the notices that come while a command runs. With `live`, also send each one as progress.

    A guest's own call gets none. A cell made that call, so its notices go under the cell.
    """
    notices: list[str] = []
    on_notice = functools.partial(_add_notice, call, notices, live)
    topics = () if call.principal.sandbox else FOR_COMMANDS
    with call.sandbox.notices.listening(on_notice, *topics):
        yield notices


def _add_notice(call: Call, notices: list[str], live: bool, text: str) -> None:
    notices.append(text)
    if live:
        call.progress(f"[sandbox] {text}")


def seconds(timeout: float | str | None) -> float | None:
    """Parse a `timeout`: a number of seconds, a duration such as "5m", or "none"."""
    if timeout is None or str(timeout).lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(timeout) < 1e300:
            timeout = float(timeout)
    if isinstance(timeout, str):
        timeout = argument("timeout", parse_duration, timeout)
    return min(timeout, 1e9)


def record_failed_start(record: RunRecord, connection: AgentConnection) -> None:
    """Record a command that could not be started, or whose box has gone."""
    if connection.alive:
        record.end(exits.ExitReason("exit", f"{SUBJECT} could not be started."), NOT_RUN)
    else:
        record.end(connection.exit_reason)


def as_text(command: str | list[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def status_of(code: int) -> int:
    """Turn an exit code, or minus a signal's number, into the status that a shell would give."""
    return code if code >= 0 else 128 - code


async def run_to_end(
    call: Call, connection: AgentConnection, command: Command, request: c.Exec, record: RunRecord, limit: float | None
) -> c.ExecResult:
    """Run a command until it exits, is stopped, or has run for `limit` seconds. Record how it ended.

    The command is killed if the caller leaves. Raise SandboxError if it cannot be started, or if its box ends.
    """
    buffers = {records.STDOUT: HeadTailBuffer(MAX_OUTPUT), records.STDERR: HeadTailBuffer(MAX_OUTPUT)}

    async def on_output(kind: int, data: bytes) -> None:
        if request.stream:
            await call.emit(m.Event(stdout=data) if kind == records.STDOUT else m.Event(stderr=data))
        elif kind in buffers:
            buffers[kind].add(data)

    async def feed(process: Process) -> None:
        if request.live_input:
            with contextlib.suppress(OSError):
                async for record in call.input.records():
                    await process.send_record(*record)
        await process.feed(request.stdin.encode())

    with collecting_notices(call, request.stream) as notices, contextlib.ExitStack() as stack:
        notify = functools.partial(_add_notice, call, notices, request.stream)
        if unreported := _unreported_restart(call):
            notify(unreported)
        try:
            async with asyncio.timeout(limit):
                process = stack.enter_context(contextlib.closing(await connection.run(command)))
                if request.live_input or request.stdin:
                    stack.callback(connection.tasks.spawn(feed(process)).cancel)
                else:
                    await process.feed(b"")
                code = await run_until(process.follow(on_output), record.stop_requested.wait())
            exit_reason = await process.explain(SUBJECT, code)
            record.end(exit_reason, status_of(code))
            if exit_reason.cause != "memory" and await process.outlived_a_memory_kill(code):
                notify(exits.lost_a_process(connection.limits.memory))
            if exit_reason.cause != "exit":
                notify(str(exit_reason))
        except TimeoutError:
            record.end(exits.timed_out(SUBJECT, limit or 0), TIMED_OUT)
        except Interrupted:
            notify(str(exits.on_request(SUBJECT)))
        except SandboxError:
            record_failed_start(record, connection)
            if not connection.alive:
                call.sandbox.feature(RunHistory).connection = None
            raise
        finally:
            if connection.alive:
                record.end(exits.on_request(SUBJECT), status_of(-signal.SIGKILL))
            record.end(connection.exit_reason)
            call.sandbox.touch()
            call.record("command-run", command=record.run.command, **record.details)
        # A program that rejects a certificate exits at once, and its exit can overtake the alert that says why.
        if record.run.exit_code and (handshakes := call.sandbox.feature(Network).gate.handshakes):
            await asyncio.wait(set(handshakes), timeout=_HANDSHAKE_GRACE)
    return c.ExecResult(
        stdout=buffers[records.STDOUT].text(),
        stderr=buffers[records.STDERR].text(),
        exit_code=record.run.exit_code or 0,
        duration=record.run.duration,
        timed_out=record.run.state == "timed out",
        cause=record.run.cause,
        notices=notices,
    )


def _unreported_restart(call: Call) -> str | None:
    """Return a notice if the last command's box has since ended by itself. A cell has been told already."""
    runs = call.sandbox.feature(RunHistory)
    exit_reason = runs.connection.exit_reason if runs.connection else None
    runs.connection = call.sandbox.box.connection if call.sandbox.box else None
    if exit_reason and not exit_reason.was_asked_for and not call.is_from_inside:
        return f"{exit_reason.message} It has been started again, without its earlier processes and /tmp."
    return None


def _argv(command: str | list[str]) -> list[list[str]]:
    """Return the ways to run a command, best first."""
    words = [command] if isinstance(command, str) else command
    if not words[0].strip():
        raise ValueError("it is empty")
    if any(len(values.text(word).encode()) > _MAX_WORD for word in words):
        raise SandboxError("too_large", "The command is longer than 128 KiB.", "Put it in a script and run that.")
    if isinstance(command, str):
        shells = [["bash", "-c", command], ["/bin/sh", "-c", command]]  # bash first, since people write for it
        is_plain = _PLAIN.fullmatch(command) and command.split()[0] not in _BUILT_IN
        return [command.split(), *shells] if is_plain else shells
    # Through `exec`, a program that is missing gives status 127 as it would in a shell.
    return [command, ["/bin/sh", "-c", 'exec "$@"', "sh", *command]]


async def run_code(call: Call, request: RunCode) -> CodeResult:
    """Run code in a kernel that keeps its variables between calls."""
    limit = seconds(request.timeout)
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
    record = begin(call, "code", request.code)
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
            stopped = exits.on_request(_CODE_SUBJECT) if record.stop_requested.is_set() else None
            record.end(result.exit_reason or stopped, 1 if result.error else 0)

    task = connection.tasks.spawn(work())
    task.add_done_callback(lambda _: record.end(connection.exit_reason))
    with collecting_notices(call, live=False) as notices:
        try:
            done, _ = await asyncio.wait([task], timeout=limit)
            if not done:
                record.end(exits.timed_out(_CODE_SUBJECT, limit or 0), TIMED_OUT)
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


HANDLERS = [
    pair(c.EXEC, execute),
    pair(c.SHELL, shell),
    pair(c.SFTP, sftp),
    pair(c.TERMINATE, terminate),
    pair(c.HISTORY, history),
    pair(RUN_CODE, run_code),
]
