"""Running commands."""

import asyncio
import contextlib
import posixpath
import time

from ...api import messages as m
from ...errors import SandboxError
from ...policy import values
from ...policy.units import parse_duration
from ...text import BothEnds
from ...wire import records
from ..link import Command
from .arguments import argument
from .call import Call

MAX_OUTPUT = 1 << 20
"""Kept of each of stdout and stderr, unless they are streamed."""
TIMED_OUT = 124
_MAX_WORD = 128 * 1024 - 1  # Linux's limit on one argument
# bash where there is one, since that is what people type for.
_SHELL = ("/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"')


async def execute(call: Call, request: m.Exec) -> m.ExecResult:
    argv = argument("command", _argv, request.command)
    env = argument("env", values.environment, request.env)
    timeout = request.timeout
    seconds = argument("timeout", parse_duration, timeout) if isinstance(timeout, str) else timeout
    link, plan = await call.sandbox.running(call.progress)
    cwd = posixpath.join(plan.workspace.cwd, request.cwd or "")
    kept = {records.STDOUT: BothEnds(MAX_OUTPUT), records.STDERR: BothEnds(MAX_OUTPUT)}

    async def on_output(kind: int, data: bytes) -> None:
        if request.stream:
            await call.emit(m.Event(stdout=data) if kind == records.STDOUT else m.Event(stderr=data))
        elif kind in kept:
            kept[kind].add(data)

    def on_notice(text: str) -> None:
        notices.append(text)
        if request.stream:
            call.progress(f"[sandbox] {text}")

    network = call.sandbox.network
    await network.before_use()
    notices: list[str] = []
    # A guest's own command is run by a cell, and its notices go there.
    telling = contextlib.nullcontext() if call.principal.sandbox else network.witness.telling(on_notice)
    began = time.monotonic()
    code = None
    with telling, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds and min(seconds, 1e9)):
            command = Command(argv, cwd, {**plan.env, **env}, plan.path)
            with contextlib.closing(await link.run(command)) as process:
                link.tasks.spawn(process.feed(request.stdin.encode()))
                code = await process.follow(on_output)
    call.sandbox.last_used = time.time()
    return m.ExecResult(
        stdout=kept[records.STDOUT].text(),
        stderr=kept[records.STDERR].text(),
        exit_code=TIMED_OUT if code is None else code if code >= 0 else 128 - code,
        duration=round(time.monotonic() - began, 4),
        timed_out=code is None,
        notices=notices,
    )


def _argv(command: str | list[str]) -> list[str]:
    words = [command] if isinstance(command, str) else command
    if not words[0].strip():
        raise ValueError("it is empty")
    if any(len(values.text(word).encode()) > _MAX_WORD for word in words):
        raise SandboxError("too_large", "The command is longer than 128 KiB.", "Put it in a script and run that.")
    # Through `exec`, a program that is missing gives status 127 as it would in a shell.
    return [*_SHELL, command] if isinstance(command, str) else ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
