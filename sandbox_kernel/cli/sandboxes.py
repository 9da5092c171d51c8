"""The commands on sandboxes that are written by hand: `exec`, `shell`, `list` and `destroy`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

import click

from .. import client
from ..api import commands
from ..api.commands import SHELL
from ..api.lifecycle import DESTROY, LIST
from ..api.messages import Event
from ..text import printable
from .terminal import (
    NOT_RUN,
    PassThroughCommand,
    call,
    json_option,
    pairs,
    print_json,
    run,
    sandbox_argument,
    show,
    standard_input,
)


@click.command(cls=PassThroughCommand)
@sandbox_argument
@click.argument("command", nargs=-1)
@click.option("--cwd", help="The folder to run in. The default is the workspace.")
def shell(sandbox: str, command: tuple[str, ...], cwd: str | None) -> None:
    """Open a shell in a sandbox.

    With COMMAND, run that on a terminal instead. The exit status is the shell's or the command's.
    """
    if not sys.stdin.isatty():
        raise click.UsageError("This needs a terminal. To pipe into a command, use `exec -i`.")
    rows, columns = _terminal_size()
    term = os.environ.get("TERM", "xterm")
    fields = {"sandbox": sandbox, "command": command, "cwd": cwd, "term": term, "rows": rows, "columns": columns}
    terminal_filter = client.TerminalFilter()

    def draw(event: Event) -> None:
        sys.stdout.buffer.write(terminal_filter.show(event))
        sys.stdout.buffer.flush()

    async def work() -> int:
        with client.Session() as session, _raw_mode():
            result = await session.invoke(SHELL, fields, draw, _terminal_input())
        return result.exit_code

    sys.exit(run(work(), failure=NOT_RUN))


def _terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(sys.stdin.fileno())
    return rows or 24, columns or 80


async def _terminal_input() -> AsyncIterator[bytes | tuple[int, int]]:
    """Yield what the user types, and the terminal's new size whenever that changes."""

    async def read() -> None:
        with contextlib.suppress(OSError):
            async for data in standard_input():
                await queue.put(data)
        await queue.put(b"")

    def resized() -> None:
        with contextlib.suppress(asyncio.QueueFull):
            queue.put_nowait(_terminal_size())

    queue: asyncio.Queue[bytes | tuple[int, int]] = asyncio.Queue(64)
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized)
    reading = asyncio.create_task(read())
    try:
        while item := await queue.get():
            yield item
    finally:
        reading.cancel()


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        # Discard unread input: the guest can make the terminal send replies, which the user's shell would run.
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


@click.command("exec", cls=PassThroughCommand)
@sandbox_argument
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", default="30s", show_default=True, metavar="TIME", help='When to kill it, or "none".')
@click.option("--cwd", help="The folder to run in. The default is the workspace.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="An environment variable for it. May be repeated.")
@click.option("-i", "--stdin", "live_input", is_flag=True, help="Pass standard input to the command.")
@json_option
def execute(command: tuple[str, ...], env: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Run a command in a sandbox, and wait for it.

    For example: `exec demo -- ls -la`. A COMMAND of one word goes to a shell, so it may hold pipes. The exit status is
    the command's own, 124 after a timeout, or 125 if it could not be run.
    """
    fields = {
        **given,
        "command": list(command) if command[1:] else command[0],
        "env": pairs(env),
        "stream": not as_json,
    }
    result = call(commands.EXEC, fields, as_json, NOT_RUN, standard_input() if given["live_input"] else None)
    if as_json:
        print_json(result)
    elif result.timed_out:
        click.echo(f"The command was stopped after {result.duration:.3g} s. Pass --timeout to allow longer.", err=True)
    sys.exit(result.exit_code)


@click.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """List your sandboxes, including those of running kernels."""
    reply = call(LIST, {}, as_json)
    show(LIST, reply.sandboxes if as_json else reply, as_json)


@click.command()
@sandbox_argument
@click.option("--wipe", is_flag=True, help="Also delete the workspace, if it is the sandbox's own.")
@json_option
def destroy(sandbox: str, wipe: bool, as_json: bool) -> None:
    """End a sandbox.

    A folder of yours stays. The sandbox's own workspace stays if you named the sandbox, unless you pass --wipe. A
    private copy of a folder is deleted.
    """
    result = call(DESTROY, {"sandbox": sandbox, "wipe": wipe}, as_json)
    if as_json:
        print_json(result)
        return
    for note in result.notes:
        click.echo(printable(note), err=True)
    click.echo(printable(f"Destroyed {sandbox}"))


COMMANDS = (execute, shell, list_all, destroy)
