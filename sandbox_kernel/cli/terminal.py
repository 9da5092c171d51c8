"""What all commands share: running a call, and showing its outcome."""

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
from ..errors import SandboxError
from ..text import printable, quoted
from ..views import VIEWS
from ..views.telemetry import event_line

_PLACES = (
    *("JUPYTER_SANDBOX_CONFIG", "JUPYTER_SANDBOX_HOME", "JUPYTER_SANDBOX_RUNTIME_DIR"),
    *("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "XDG_DATA_HOME"),
)
_ENGINE = (
    *("DOCKER_HOST", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY", "DOCKER_CONTEXT", "DOCKER_CONFIG"),
    *("XDG_RUNTIME_DIR", "KUBECONFIG"),
)


def path_variables() -> dict[str, str]:
    """Those that lead to the user's settings and sandboxes, with full paths."""
    found = {name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in _PLACES if os.environ.get(name)}
    if folders := [os.path.abspath(path) for path in os.environ.get("JUPYTER_CONFIG_PATH", "").split(":") if path]:
        found["JUPYTER_CONFIG_PATH"] = ":".join(folders)
    return found


def engine_variables() -> dict[str, str]:
    """Those that choose the daemon or the cluster."""
    return {name: os.environ[name] for name in _ENGINE if os.environ.get(name)}


T = TypeVar("T")

NOT_RUN = 125
"""The exit status when a command or a notebook could not be run at all."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print the reply as JSON.")
profile_option = click.option("--profile", default="default", show_default=True, help="A profile in sandbox.toml.")

# Any control character but tab, newline, return and backspace, unless it begins a colour or a line erase.
_CONTROL = re.compile(rb"\x1b(?!\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f]|\xc2[\x80-\x9f]|\xc2\Z")


class PassThroughCommand(click.Command):
    """One that takes a command line, whose options look like its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            hint = "If it is meant for the command, put -- before the command."
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from None


def run(work: Coroutine[Any, Any, T], as_json: bool = False, failure: int = 1) -> T:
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
    with client.Session() as session:
        return run(session.invoke(operation, fields, EventPrinter(as_json), feed), as_json, failure)


def show(operation: Operation[Any, Any], reply: object, as_json: bool) -> None:
    if as_json:
        print_json(reply)
    elif text := str(VIEWS[operation.name](msgspec.to_builtins(reply))):
        click.echo(text)


def pairs(words: Sequence[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise click.UsageError(f"{quoted(word)} has no value. Write it as NAME=VALUE.")
    return dict(word.split("=", 1) for word in words)


def read_input() -> str:
    data = sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1)
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise click.UsageError("Standard input is not UTF-8 text, or is longer than 8 MiB.") from None


async def standard_input() -> AsyncIterator[bytes]:
    """As it comes. Its mode is left alone, since other programs share it."""
    loop, descriptor = asyncio.get_running_loop(), sys.stdin.fileno()
    while True:
        readable = asyncio.Event()
        # A file is always ready. Linux refuses to wait for one, and macOS would never tell of its end.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            with contextlib.suppress(OSError):  # so is /dev/null
                loop.add_reader(descriptor, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(descriptor)
        if not (data := os.read(descriptor, 1 << 20)):
            return
        yield data


def complete_sandbox(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    with contextlib.suppress(SandboxError), client.Session() as session:
        return [box.name for box in asyncio.run(session.invoke(LIST, {})).sandboxes if box.name.startswith(begun)]
    return []


sandbox_argument = click.argument("sandbox", shell_complete=complete_sandbox)


def sandbox_or_folder(where: str) -> dict[str, Any]:
    """A bare word is a sandbox first, and a path if there is no such sandbox."""
    is_path = "/" in where or where in (".", "..")
    folder = os.path.abspath(where) if is_path or os.path.lexists(where) else None
    return {"sandbox": None if is_path else where, "folder": folder}


class EventPrinter:
    """Shows events as they come. A guest's bytes reach a pipe untouched, but cannot drive a terminal."""

    def __init__(self, as_json: bool = False) -> None:
        self._as_json = as_json
        self._held = {"stdout": b"", "stderr": b""}

    def __call__(self, event: Event) -> None:
        if event.progress:
            click.echo(printable(event.progress), err=True)
        if event.item is not None:
            click.echo(msgspec.json.encode(event.item).decode() if self._as_json else event_line(event.item))
        if event.total and sys.stderr.isatty():
            share = min(1.0, (event.done or 0) / event.total)
            click.echo(f"\r[{'#' * int(share * 40):40}] {share:4.0%}", nl=share == 1, err=True)
        for name in self._held:
            if data := getattr(event, name):
                self._write(name, getattr(sys, name).buffer, data)

    def _write(self, name: str, stream: BinaryIO, data: bytes) -> None:
        if stream.isatty():
            data = self._held[name] + data
            # A sequence that is cut by the end of this piece is judged together with the next.
            unfinished = re.search(rb"(\x1b(\[[0-9;]{0,30})?|\xc2)\Z", data)
            cut = unfinished.start() if unfinished else len(data)
            self._held[name] = data[cut:]
            data = _CONTROL.sub(lambda match: ascii(match[0])[2:-1].encode(), data[:cut])
        stream.write(data)
        stream.flush()
