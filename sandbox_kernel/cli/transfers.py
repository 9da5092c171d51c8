"""The commands on files that need more than the table gives. Standard input and output carry any bytes."""

import os
import stat
import sys
from collections.abc import AsyncIterator
from typing import Any

import click

from .. import client
from ..api import files as f
from ..api.files import default_download_target
from ..api.messages import Event
from .terminal import Shower, call, json_option, read_input, run, sandbox_argument, show, standard_input

encoding_option = click.option(
    "--encoding", type=click.Choice(["text", "base64"]), help="Handle it as UTF-8 text or as Base64, up to 8 MiB."
)


@click.command()
@sandbox_argument
@click.argument("path")
@click.option("--offset", type=int, help="How many lines to skip.")
@click.option("--limit", type=int, help="At most this many lines.")
@encoding_option
@json_option
def read(sandbox: str, path: str, as_json: bool, **options: Any) -> None:
    """Print a file. With no options, it may have any size and any bytes."""
    fields, shower = {"sandbox": sandbox, "path": path}, Shower()
    given = {name: value for name, value in options.items() if value is not None}
    if given or as_json:
        found = call(f.READ, {**fields, **given}, as_json)
        show(f.READ, found, as_json) if as_json else shower(Event(stdout=found.content.encode()))
        return
    bar = _Bar(is_wanted=not sys.stdout.isatty())

    def on_event(event: Event) -> None:
        bar.total = event.total or bar.total
        shower(Event(progress=event.progress, stdout=event.stdout))
        bar.advance(len(event.stdout or b""))

    with client.Session() as session:
        run(session.invoke(f.READ_BYTES, fields, on_event))


@click.command()
@sandbox_argument
@click.argument("path")
@click.argument("content", required=False)
@encoding_option
@json_option
def write(sandbox: str, path: str, content: str | None, encoding: str | None, as_json: bool) -> None:
    """Write a file whole, from CONTENT or else from standard input, which may have any size and any bytes."""

    async def feed() -> AsyncIterator[bytes]:
        bar, source = _Bar(is_wanted=True), os.fstat(sys.stdin.fileno())
        bar.total = source.st_size if stat.S_ISREG(source.st_mode) else 0
        async for piece in standard_input():
            yield piece
            bar.advance(len(piece))

    fields, content = {"sandbox": sandbox, "path": path}, None if content == "-" else content
    if content is None and encoding is None:
        written = f.WriteResult([call(f.WRITE_BYTES, fields, as_json, feed=feed())])
    else:
        text = read_input() if content is None else content
        written = call(f.WRITE, {**fields, "content": text, "encoding": encoding or "text"}, as_json)
    show(f.WRITE, written, as_json)


@click.command()
@sandbox_argument
@click.argument("source")
@click.argument("target", type=click.Path(readable=False), required=False)
@click.option("--overwrite", is_flag=True, help="Replace files that are there. They are kept for 30 days.")
@json_option
def download(source: str, target: str | None, as_json: bool, **given: Any) -> None:
    """Copy a file or a folder out of a sandbox.

    TARGET is what it becomes: by default, its own name in this folder. A file may be put in a folder.
    """
    fields = {**given, "source": source, "target": default_download_target(source) if target is None else target}
    show(f.DOWNLOAD, call(f.DOWNLOAD, fields, as_json), as_json)


class _Bar:
    """For bytes that pass through this process. It is drawn once for each percent."""

    def __init__(self, is_wanted: bool) -> None:
        self.total = self._done = 0
        self._is_wanted, self._shower = is_wanted, Shower()

    def advance(self, size: int) -> None:
        before, self._done = self._done, min(self._done + size, self.total)
        if self._is_wanted and self.total and before * 100 // self.total != self._done * 100 // self.total:
            self._shower(Event(done=self._done, total=self.total))


COMMANDS = (read, write, download)
