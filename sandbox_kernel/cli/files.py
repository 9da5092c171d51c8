"""The commands about a workspace: reviewing its changes, and sharing more with it."""

import os
import stat
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import click

from .. import client
from ..api import files as f
from ..api.files import APPLY, DIFF, DISCARD, MOUNT, ReviewResult, default_download_target
from ..api.messages import Event
from ..api.operation import Operation
from .terminal import (
    EventPrinter,
    call,
    json_option,
    read_input,
    run,
    sandbox_argument,
    sandbox_or_folder,
    show,
    standard_input,
)

F = TypeVar("F", bound=Callable[..., Any])


def _pending_arguments(command: F) -> F:
    for decorate in (json_option, click.argument("paths", nargs=-1), click.argument("where", required=False)):
        command = decorate(command)
    return command


def _addressing(where: str | None, paths: tuple[str, ...]) -> dict[str, Any]:
    return {**sandbox_or_folder(where or os.curdir), "paths": list(paths) if where else [os.curdir]}


@click.command()
@_pending_arguments
def diff(where: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Show the changes that wait for review.

    WHERE is a sandbox, even one that has ended, or a workspace, or a folder or file in one. By default it is the
    whole workspace around this folder. PATHS are from the top of the workspace.
    """
    show(DIFF, call(DIFF, _addressing(where, paths), as_json), as_json)


@click.command()
@_pending_arguments
@click.option("--force", is_flag=True, help="Overwrite files that have changed outside the sandbox too.")
@click.option("--as-shown", metavar="TOKEN", help="Apply nothing unless the changes are still those of that diff.")
def apply(where: str | None, paths: tuple[str, ...], as_json: bool, force: bool, as_shown: str | None) -> None:
    """Write changes to the real folder: all, or PATHS. Exits with 1 if any is left out."""
    _settle(APPLY, {**_addressing(where, paths), "force": force, "as_shown": as_shown}, as_json)


@click.command()
@_pending_arguments
@click.option("--as-shown", metavar="TOKEN", help="Discard nothing unless the changes are still those of that diff.")
def discard(where: str | None, paths: tuple[str, ...], as_json: bool, as_shown: str | None) -> None:
    """Drop changes that wait for review: all, or PATHS."""
    _settle(DISCARD, {**_addressing(where, paths), "as_shown": as_shown}, as_json)


def _settle(operation: Operation[Any, ReviewResult], fields: dict[str, Any], as_json: bool) -> None:
    show(operation, outcome := call(operation, fields, as_json), as_json)
    sys.exit(1 if outcome.left else 0)


@click.command()
@click.argument("path", required=False)
@click.option("--for", "folder", default=".", metavar="FOLDER", help="The notebook's folder. This one by default.")
@click.option("--target", metavar="PATH", help="Where the sandbox finds it. The same path by default.")
@click.option("--rw", is_flag=True, help="Let the sandbox write there.")
@click.option("--remove", is_flag=True, help="Stop sharing PATH.")
@json_option
def mount(path: str | None, folder: str, target: str | None, rw: bool, remove: bool, as_json: bool) -> None:
    """Share PATH, read-only, with the sandboxes of a folder from now on. With no PATH, list what is shared."""
    if not path and (target or rw or remove):
        raise click.UsageError("Name the PATH that those options are for.")

    fields = {"folder": folder, "source": path, "target": target, "mode": "rw" if rw else "ro", "remove": remove}
    show(MOUNT, call(MOUNT, fields, as_json), as_json)
    if path and not as_json:
        click.echo("Restart the kernel for that to take effect. Background jobs then end, and /tmp is emptied.")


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
    fields, shower = {"sandbox": sandbox, "path": path}, EventPrinter()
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
        self._is_wanted, self._shower = is_wanted, EventPrinter()

    def advance(self, size: int) -> None:
        before, self._done = self._done, min(self._done + size, self.total)
        if self._is_wanted and self.total and before * 100 // self.total != self._done * 100 // self.total:
            self._shower(Event(done=self._done, total=self.total))


COMMANDS = (read, write, download, diff, apply, discard, mount)
