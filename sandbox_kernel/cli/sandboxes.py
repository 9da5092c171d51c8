"""The commands on sandboxes that need more than the table gives."""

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
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
def shell(sandbox: str, command: tuple[str, ...], cwd: str | None) -> None:
    """Open a shell in SANDBOX, or run COMMAND, on a terminal. The exit status is its own."""
    if not sys.stdin.isatty():
        raise click.UsageError("This needs a terminal. To pipe into a command, use `exec -i`.")
    rows, columns = _size()
    fields = {"sandbox": sandbox, "command": command, "cwd": cwd, "rows": rows, "columns": columns}

    screen = client.TerminalFilter()

    def draw(event: Event) -> None:
        sys.stdout.buffer.write(screen.show(event))
        sys.stdout.buffer.flush()

    async def work() -> int:
        with client.Session() as session, _raw():
            return (
                await session.invoke(SHELL, {**fields, "term": os.environ.get("TERM", "xterm")}, draw, _typing())
            ).exit_code

    sys.exit(run(work(), failure=NOT_RUN))


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(sys.stdin.fileno())
    return rows or 24, columns or 80


async def _typing() -> AsyncIterator[bytes | tuple[int, int]]:
    async def read() -> None:
        with contextlib.suppress(OSError):
            async for data in standard_input():
                await typed.put(data)
        await typed.put(b"")

    def resized() -> None:
        with contextlib.suppress(asyncio.QueueFull):
            typed.put_nowait(_size())

    typed: asyncio.Queue[bytes | tuple[int, int]] = asyncio.Queue(64)
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized)
    reading = asyncio.create_task(read())
    try:
        while item := await typed.get():
            yield item
    finally:
        reading.cancel()


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        # What the guest made the terminal answer must not be left for the user's own shell to read.
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


@click.command("exec", cls=PassThroughCommand)
@sandbox_argument
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", default="30s", show_default=True, metavar="TIME", help='Or "none".')
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for this command. May be repeated.")
@click.option("-i", "--stdin", "live_input", is_flag=True, help="Pass standard input on.")
@json_option
def execute(command: tuple[str, ...], env: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Run COMMAND in SANDBOX, as in `exec demo -- ls -la`.

    A single word goes to a shell, so it may hold pipes. The exit status is the command's own, 124 after
    a timeout, or 125 if it could not be run.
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
    """List your sandboxes, those of running kernels included."""
    found = call(LIST, {}, as_json)
    show(LIST, found.sandboxes if as_json else found, as_json)


@click.command()
@sandbox_argument
@click.option("--wipe", is_flag=True, help="Remove its workspace too, if that is the sandbox's own.")
@json_option
def destroy(sandbox: str, wipe: bool, as_json: bool) -> None:
    """End SANDBOX. A folder of yours stays, as does its own workspace if you named it. A private copy goes."""
    farewell = call(DESTROY, {"sandbox": sandbox, "wipe": wipe}, as_json)
    for note in () if as_json else farewell.notes:
        click.echo(printable(note), err=True)
    print_json(farewell) if as_json else click.echo(printable(f"Destroyed {sandbox}"))


COMMANDS = (execute, list_all, destroy)
