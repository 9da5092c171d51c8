"""Running a command and waiting for it."""

import asyncio
import contextlib
import functools
import posixpath
import re
import shlex
import signal
from collections.abc import Iterator
from dataclasses import replace

from ...aio import Interrupted, run_until
from ...api import commands as c
from ...api import messages as m
from ...errors import SandboxError
from ...planning.etc import expand_home
from ...policy import values
from ...policy.values import parse_duration
from ...text import HeadTailBuffer
from ...wire import records
from ..box import exits
from ..box.connection import AgentConnection, Command, Process
from ..call import Call, argument, pair
from ..sandbox.notices import ABOUT_CODE
from .history import RunHistory, RunRecord

MAX_OUTPUT = 1 << 20
"""Kept of each of stdout and stderr, unless they are streamed."""
TIMED_OUT, NOT_RUN = 124, 125
SUBJECT = "The command"
_MAX_WORD = 128 * 1024 - 1  # Linux's limit on one argument
# Words that a shell would pass on unchanged need none, unless it has a command of its own that differs.
_PLAIN = re.compile(r"[\w./+-]+( [\w./+=:,@%-]+)*", re.ASCII)
_BUILT_IN = {"echo", "printf", "pwd", "kill", "test", "time", "type", "command", "cd", "umask", "ulimit", "hash"}
_SCRIPT = 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"'


async def execute(call: Call, request: c.Exec) -> c.ExecResult:
    limit = seconds(request.timeout)
    connection, command = await prepare(call, request)
    return await run_to_end(
        call,
        connection,
        command,
        request,
        call.sandbox.feature(RunHistory).begin("exec", as_text(request.command), call.principal.label),
        limit,
    )


async def shell(call: Call, request: c.Shell) -> c.ExecResult:
    words = (
        request.command
        if request.command[1:]
        else ["/bin/sh", "-c", _SCRIPT if request.command else c.EXEC_BEST_SHELL, *request.command]
    )
    env = {**request.env, "TERM": request.term}
    run = c.Exec(command=words, cwd=request.cwd, env=env, stream=True, live_input=True)
    connection, command = await prepare(call, run)
    entry = call.sandbox.feature(RunHistory).begin(
        "shell", shlex.join(request.command) or "shell", call.principal.label
    )
    return await run_to_end(
        call, connection, replace(command, terminal=(request.rows, request.columns)), run, entry, None
    )


async def terminate(call: Call, request: m.Addressed) -> c.Runs:
    entries = [entry for entry in call.sandbox.feature(RunHistory).current if entry.run.kind != "job"]
    for entry in entries:
        entry.unwanted.set()
    with contextlib.suppress(TimeoutError):  # a guest's own call may be one of them
        async with asyncio.timeout(5):
            for entry in entries:
                await entry.ended.wait()
    if entries:
        call.record("terminated", runs=[entry.run.id for entry in entries])
    return c.Runs([entry.describe() for entry in entries])


async def history(call: Call, request: c.ListHistory) -> c.Runs:
    return c.Runs([entry.describe() for entry in call.sandbox.feature(RunHistory).history][-request.limit :])


async def prepare(call: Call, request: c.StartCommand) -> tuple[AgentConnection, Command]:
    *preferred, argv = argument("command", _argv, request.command)
    env = argument("env", values.environment, request.env)
    box = await call.sandbox.ensure_running(call.progress)
    await call.sandbox.before_command(box)
    connection, plan = box.connection, box.plan
    cwd = posixpath.join(plan.workspace.cwd, expand_home(request.cwd or ""))
    return connection, Command(
        argv, cwd, {**plan.env, "PWD": posixpath.normpath(cwd)}, plan.path, own_env=env, preferred=preferred
    )


@contextlib.contextmanager
def gathering_notices(call: Call, live: bool) -> Iterator[list[str]]:
    """A guest's own call is made by a cell, and its notices go there."""

    notices: list[str] = []
    on_notice = functools.partial(_tell, call, notices, live)
    with contextlib.nullcontext() if call.principal.sandbox else call.sandbox.notices.listening(on_notice, *ABOUT_CODE):
        yield notices


def _tell(call: Call, notices: list[str], live: bool, text: str) -> None:
    notices.append(text)
    if live:
        call.progress(f"[sandbox] {text}")


def seconds(timeout: float | str | None) -> float | None:
    if timeout is None or str(timeout).lower() == "none":
        return None
    with contextlib.suppress(ValueError):
        timeout = float(timeout) if 0 < float(timeout) < 1e300 else timeout
    return min(argument("timeout", parse_duration, timeout) if isinstance(timeout, str) else timeout, 1e9)


def end_unrun(entry: RunRecord, connection: AgentConnection) -> None:
    """Record a command that could not be started, or whose box has gone."""
    if connection.alive:
        entry.end(exits.ExitReason("exit", f"{SUBJECT} could not be started."), NOT_RUN)
    else:
        entry.end(connection.exit_reason)


def as_text(command: str | list[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def status_of(code: int) -> int:
    """As a shell gives it."""
    return code if code >= 0 else 128 - code


async def run_to_end(
    call: Call, connection: AgentConnection, command: Command, request: c.Exec, entry: RunRecord, limit: float | None
) -> c.ExecResult:
    kept = {records.STDOUT: HeadTailBuffer(MAX_OUTPUT), records.STDERR: HeadTailBuffer(MAX_OUTPUT)}

    async def on_output(kind: int, data: bytes) -> None:
        if request.stream:
            await call.emit(m.Event(stdout=data) if kind == records.STDOUT else m.Event(stderr=data))
        elif kind in kept:
            kept[kind].add(data)

    async def feed(process: Process) -> None:
        if request.live_input:
            with contextlib.suppress(OSError):
                async for record in call.input.records():
                    await process.give(*record)
        await process.feed(request.stdin.encode())

    with gathering_notices(call, request.stream) as notices, contextlib.ExitStack() as stack:
        tell = functools.partial(_tell, call, notices, request.stream)
        if unreported := _unreported_restart(call):
            tell(unreported)
        try:
            async with asyncio.timeout(limit):
                process = stack.enter_context(contextlib.closing(await connection.run(command)))
                if request.live_input or request.stdin:
                    stack.callback(connection.tasks.spawn(feed(process)).cancel)
                else:
                    await process.feed(b"")
                code = await run_until(process.follow(on_output), entry.unwanted.wait())
            ending = await process.explain(SUBJECT, code)
            entry.end(ending, status_of(code))
            if ending.cause != "memory" and await process.outlived_a_memory_kill(code):
                tell(exits.lost_a_process(connection.limits.memory))
            if ending.cause != "exit":
                tell(str(ending))
        except TimeoutError:
            entry.end(exits.timed_out(SUBJECT, limit or 0), TIMED_OUT)
        except Interrupted:
            tell(str(exits.on_request(SUBJECT)))
        except SandboxError:
            end_unrun(entry, connection)
            if not connection.alive:
                call.sandbox.feature(RunHistory).connection = None
            raise
        finally:
            if connection.alive:
                entry.end(exits.on_request(SUBJECT), status_of(-signal.SIGKILL))
            entry.end(connection.exit_reason)
            call.sandbox.touch()
            call.record("command-run", command=entry.run.command, **entry.details)
    return c.ExecResult(
        stdout=kept[records.STDOUT].text(),
        stderr=kept[records.STDERR].text(),
        exit_code=entry.run.exit_code or 0,
        duration=entry.run.duration,
        timed_out=entry.run.state == "timed out",
        cause=entry.run.cause,
        notices=notices,
    )


def _unreported_restart(call: Call) -> str | None:
    """Word a notice if the box of the last command has since ended by itself. A cell has been told already."""
    runs = call.sandbox.feature(RunHistory)
    ending = runs.connection.exit_reason if runs.connection else None
    runs.connection = call.sandbox.box.connection if call.sandbox.box else None
    if ending and not ending.was_asked_for and not call.is_from_inside:
        return f"{ending.message} It has been started again, without its earlier processes and /tmp."
    return None


def _argv(command: str | list[str]) -> list[list[str]]:
    """The ways to run it, best first."""
    words = [command] if isinstance(command, str) else command
    if not words[0].strip():
        raise ValueError("it is empty")
    if any(len(values.text(word).encode()) > _MAX_WORD for word in words):
        raise SandboxError("too_large", "The command is longer than 128 KiB.", "Put it in a script and run that.")
    if isinstance(command, str):  # bash where there is one, since that is what people type for
        is_plain = _PLAIN.fullmatch(command) and command.split()[0] not in _BUILT_IN
        return [*([command.split()] if is_plain else []), ["bash", "-c", command], ["/bin/sh", "-c", command]]
    # Through `exec`, a program that is missing gives status 127 as it would in a shell.
    return [command, ["/bin/sh", "-c", 'exec "$@"', "sh", *command]]


HANDLERS = [pair(c.EXEC, execute), pair(c.SHELL, shell), pair(c.TERMINATE, terminate), pair(c.HISTORY, history)]
