"""What all commands share: running a call, and showing its outcome."""

import asyncio
import re
import sys
from collections.abc import Coroutine
from typing import Any, BinaryIO, TypeVar

import click
import msgspec

from ..api.messages import Event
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
