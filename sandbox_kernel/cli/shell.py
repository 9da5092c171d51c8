"""`jupyter sandbox shell`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator

import click

from .. import client
from ..api.commands import SHELL
from ..api.messages import Event
from .terminal import NOT_RUN, Runner, run, sandbox_argument, standard_input


@click.command(cls=Runner)
@sandbox_argument
@click.argument("command", nargs=-1)
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
def shell(sandbox: str, command: tuple[str, ...], cwd: str | None) -> None:
    """Open a shell in SANDBOX, or run COMMAND, on a terminal. The exit status is its own."""
    if not sys.stdin.isatty():
        raise click.UsageError("This needs a terminal. To pipe into a command, use `exec -i`.")
    rows, columns = _size()
    fields = {"sandbox": sandbox, "command": command, "cwd": cwd, "rows": rows, "columns": columns}

    screen = client.Screen()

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
