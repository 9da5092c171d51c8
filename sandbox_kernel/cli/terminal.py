"""What all commands share: running a call, and showing its outcome."""

import asyncio
import os
import re
import sys
from collections.abc import Callable, Coroutine
from typing import Any, BinaryIO, TypeVar

import click
import msgspec

from .. import client
from ..api.messages import Event
from ..api.operations import Operation, ReplyT, RequestT
from ..errors import SandboxError
from ..text import printable

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the reply as JSON.")
profile_option = click.option("--profile", default="default", show_default=True, help="A profile in sandbox.toml.")

# Any control character but tab, newline, return and backspace, unless it begins a colour or a line erase.
_CONTROL = re.compile(rb"\x1b(?!\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1a\x1c-\x1f]|\xc2[\x80-\x9f]|\xc2\Z")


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


def show_call(
    operation: Operation[RequestT, ReplyT], request: RequestT, view: Callable[[Any], str], as_json: bool
) -> None:
    """On the sandbox that the request names."""
    reply = run(client.call_sandbox(operation, request), as_json)
    print_json(reply) if as_json else click.echo(view(msgspec.to_builtins(reply)))


def sandbox_or_folder(where: str) -> dict[str, Any]:
    """A bare word is a sandbox first, and a path if there is no such sandbox."""
    is_path = "/" in where or where in (".", "..")
    folder = os.path.abspath(where) if is_path or os.path.lexists(where) else None
    return {"sandbox": None if is_path else where, "folder": folder}


class Shower:
    """Shows events as they come. A guest's bytes reach a pipe untouched, but cannot drive a terminal."""

    def __init__(self) -> None:
        self._held = {"stdout": b"", "stderr": b""}

    def __call__(self, event: Event) -> None:
        if event.progress:
            click.echo(printable(event.progress), err=True)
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
