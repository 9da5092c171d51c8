"""What all commands share: calling an operation, reading input, and printing replies and events."""

import asyncio
import contextlib
import os
import re
import stat
import sys
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

import click
import msgspec

from .. import client
from ..api.lifecycle import LIST
from ..api.messages import Event
from ..api.operation import MAX_REQUEST_BYTES, Operation, ReplyT
from ..client.connection import wait_readable
from ..errors import SandboxError
from ..text import printable, quoted
from ..views import VIEWS
from ..views.telemetry import event_line

_PATH_VARIABLES = (
    *("JUPYTER_SANDBOX_CONFIG", "JUPYTER_SANDBOX_HOME", "JUPYTER_SANDBOX_RUNTIME_DIR"),
    *("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "XDG_DATA_HOME"),
)
_ENGINE_VARIABLES = (
    *("DOCKER_HOST", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY", "DOCKER_CONTEXT", "DOCKER_CONFIG"),
    *("XDG_RUNTIME_DIR", "KUBECONFIG"),
)

T = TypeVar("T")

NOT_RUN = 125
"""The exit status when a command or a notebook could not be run at all."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print the reply as JSON.")
profile_option = click.option("--profile", default="default", show_default=True, help="A profile in sandbox.toml.")

# Any control character but tab, newline, return and backspace, unless it begins a colour or a line erase.
_CONTROL = re.compile(rb"\x1b(?!\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f]|\xc2[\x80-\x9f]|\xc2\Z")


def path_variables() -> dict[str, str]:
    """Return the environment variables that locate the user's settings and sandboxes, with absolute paths.

    They go into printed configurations, because desktop clients and editors pass on little of their environment.
    """
    variables = {
        name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in _PATH_VARIABLES if os.environ.get(name)
    }
    if folders := [os.path.abspath(path) for path in os.environ.get("JUPYTER_CONFIG_PATH", "").split(":") if path]:
        variables["JUPYTER_CONFIG_PATH"] = ":".join(folders)
    return variables


def engine_variables() -> dict[str, str]:
    """Return the environment variables that choose the container daemon or the cluster."""
    return {name: os.environ[name] for name in _ENGINE_VARIABLES if os.environ.get(name)}


class PassThroughCommand(click.Command):
    """A command that takes another command line. An unknown option gets a hint about `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            hint = "If it is meant for the command, put -- before the command."
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from None


def run(work: Coroutine[Any, Any, T], as_json: bool = False, failure: int = 1) -> T:
    """Run a coroutine and return its result. On a SandboxError, print it and exit with the status `failure`."""
    try:
        return asyncio.run(work)
    except SandboxError as error:
        if as_json:
            print_json({"error": error.to_json()})
        else:
            click.echo(printable(f"Error: {error}", keep="\n"), err=True)
        sys.exit(failure)
    except KeyboardInterrupt:
        sys.exit(130)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def call(
    operation: Operation[Any, ReplyT],
    fields: Mapping[str, Any],
    as_json: bool,
    failure: int = 1,
    feed: client.Feed | None = None,
) -> ReplyT:
    """Call an operation and return its reply. Events are printed as they come, and an error exits as in `run`."""
    with client.Session() as session:
        return run(session.invoke(operation, fields, EventPrinter(as_json), feed), as_json, failure)


def show(operation: Operation[Any, Any], reply: object, as_json: bool) -> None:
    if as_json:
        print_json(reply)
    elif text := str(VIEWS[operation.name](msgspec.to_builtins(reply))):
        click.echo(text)


def pairs(words: Sequence[str]) -> dict[str, str]:
    """Parse NAME=VALUE words."""
    for word in words:
        if "=" not in word:
            raise click.UsageError(f"{quoted(word)} has no value. Write it as NAME=VALUE.")
    return dict(word.split("=", 1) for word in words)


def read_input() -> str:
    """Read standard input as text, up to the size of a request."""
    data = sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1)
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise click.UsageError("Standard input is not UTF-8 text, or is longer than 8 MiB.") from None


async def standard_input() -> AsyncIterator[bytes]:
    """Yield standard input as it arrives. It is left in blocking mode, because other programs share it."""
    descriptor = sys.stdin.fileno()
    while True:
        # A regular file is always ready. Linux refuses to wait for one, and macOS would never report its end.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            with contextlib.suppress(OSError):  # Linux also refuses to wait for /dev/null
                await wait_readable(descriptor)
        if not (data := os.read(descriptor, 1 << 20)):
            return
        yield data


def complete_sandbox(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    with contextlib.suppress(SandboxError), client.Session() as session:
        sandboxes = asyncio.run(session.invoke(LIST, {})).sandboxes
        return [sandbox.name for sandbox in sandboxes if sandbox.name.startswith(prefix)]
    return []


sandbox_argument = click.argument("sandbox", shell_complete=complete_sandbox)


def sandbox_or_folder(where: str) -> dict[str, Any]:
    """Return the request fields for a WHERE argument.

    A word with no slash means a sandbox, or else a path if there is no such sandbox.
    """
    is_path = "/" in where or where in (".", "..")
    folder = os.path.abspath(where) if is_path or os.path.lexists(where) else None
    return {"sandbox": None if is_path else where, "folder": folder}


class EventPrinter:
    """Prints a call's events as they come.

    A guest's bytes reach a pipe unchanged. On a terminal, control sequences other than colours are escaped.
    """

    def __init__(self, as_json: bool = False) -> None:
        self._as_json = as_json
        self._unfinished = {"stdout": b"", "stderr": b""}

    def __call__(self, event: Event) -> None:
        if event.progress:
            click.echo(printable(event.progress), err=True)
        if event.item is not None:
            click.echo(msgspec.json.encode(event.item).decode() if self._as_json else event_line(event.item))
        if event.total and sys.stderr.isatty():
            share = min(1.0, (event.done or 0) / event.total)
            click.echo(f"\r[{'#' * int(share * 40):40}] {share:4.0%}", nl=share == 1, err=True)
        for name in self._unfinished:
            if data := getattr(event, name):
                self._write(name, getattr(sys, name).buffer, data)

    def _write(self, name: str, stream: BinaryIO, data: bytes) -> None:
        if stream.isatty():
            data = self._unfinished[name] + data
            # Hold back a sequence that this piece cuts off, and check it together with the next piece.
            unfinished = re.search(rb"(\x1b(\[[0-9;]{0,30})?|\xc2)\Z", data)
            cut = unfinished.start() if unfinished else len(data)
            self._unfinished[name] = data[cut:]
            data = _CONTROL.sub(lambda match: ascii(match[0])[2:-1].encode(), data[:cut])
        stream.write(data)
        stream.flush()
