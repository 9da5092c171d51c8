"""`jupyter sandbox shell`."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Iterator

import click

from .. import client
from ..api.commands import SHELL
from ..api.messages import Event
from ..text import printable
from .sandboxes import NOT_RUN, sandbox_argument
from .terminal import run, standard_input

# Control strings can set the clipboard, and have some terminals write files or type. Drawing needs none of them.
_STRING_START = re.compile(rb"\x1b[\x00-\x1f\x7f]*[]P_^Xk]|\xc2[\x90\x98\x9d-\x9f]")
_STRING_END = re.compile(rb"\x07|\x1b\\|\xc2\x9c|[\x18\x1a\n]")
_UNFINISHED = re.compile(rb"(\x1b[\x00-\x1f\x7f]*|\xc2)\Z")
_CANCEL = b"\x18"


class Screen:
    """Passes on what draws, and drops control strings."""

    def __init__(self) -> None:
        self._held = b""
        self._is_in_string = False

    def filter(self, data: bytes) -> bytes:
        data, passed = self._held + data, []
        while found := (_STRING_END if self._is_in_string else _STRING_START).search(data):
            # The terminal must not join what came before a string to what comes after it.
            passed.append(b"" if self._is_in_string else data[: found.start()] + _CANCEL)
            data, self._is_in_string = data[found.end() :], not self._is_in_string
        unfinished = _UNFINISHED.search(data)
        self._held = unfinished[0][:1] if unfinished else b""
        return b"".join(passed) + (b"" if self._is_in_string else data[: unfinished.start() if unfinished else None])

    def __call__(self, event: Event) -> None:
        notice = f"\r\n{printable(event.progress)}\r\n".encode() if event.progress else b""
        sys.stdout.buffer.write(notice + self.filter(event.stdout or b""))
        sys.stdout.buffer.flush()


@click.command()
@sandbox_argument
@click.argument("command", nargs=-1)
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
def shell(sandbox: str, command: tuple[str, ...], cwd: str | None) -> None:
    """Open a shell in SANDBOX, or run COMMAND, on a terminal. The exit status is its own."""
    if not sys.stdin.isatty():
        raise click.UsageError("This needs a terminal. To pipe into a command, use `exec -i`.")
    rows, columns = _size()
    fields = {"sandbox": sandbox, "command": command, "cwd": cwd, "rows": rows, "columns": columns}

    async def work() -> int:
        with client.Session() as session, _raw():
            return (
                await session.invoke(SHELL, {**fields, "term": os.environ.get("TERM", "xterm")}, Screen(), _typing())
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
