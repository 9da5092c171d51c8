"""The commands on files that are written by hand: transfers, review and mounts."""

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


def _review_arguments(command: F) -> F:
    for decorate in (json_option, click.argument("paths", nargs=-1), click.argument("where", required=False)):
        command = decorate(command)
    return command


def _review_fields(where: str | None, paths: tuple[str, ...]) -> dict[str, Any]:
    return {**sandbox_or_folder(where or os.curdir), "paths": list(paths) if where else [os.curdir]}


@click.command()
@_review_arguments
def diff(where: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Show the changes that wait for review.

    WHERE is a sandbox (even one that has ended), a workspace, or a folder or file in a workspace. The default is the
    whole workspace that holds the current folder. PATHS are relative to the top of the workspace.
    """
    show(DIFF, call(DIFF, _review_fields(where, paths), as_json), as_json)


@click.command()
@_review_arguments
@click.option("--force", is_flag=True, help="Overwrite files that have changed outside the sandbox too.")
@click.option("--as-shown", metavar="TOKEN", help="Apply nothing unless the changes are still those of that diff.")
def apply(where: str | None, paths: tuple[str, ...], as_json: bool, force: bool, as_shown: str | None) -> None:
    """Write changes that wait for review to the real folder.

    WHERE and PATHS are as for `diff`. The exit status is 1 if any change was left out.
    """
    _finish_review(APPLY, {**_review_fields(where, paths), "force": force, "as_shown": as_shown}, as_json)


@click.command()
@_review_arguments
@click.option("--as-shown", metavar="TOKEN", help="Discard nothing unless the changes are still those of that diff.")
def discard(where: str | None, paths: tuple[str, ...], as_json: bool, as_shown: str | None) -> None:
    """Drop changes that wait for review.

    WHERE and PATHS are as for `diff`.
    """
    _finish_review(DISCARD, {**_review_fields(where, paths), "as_shown": as_shown}, as_json)


def _finish_review(operation: Operation[Any, ReviewResult], fields: dict[str, Any], as_json: bool) -> None:
    result = call(operation, fields, as_json)
    show(operation, result, as_json)
    sys.exit(1 if result.left else 0)


@click.command()
@click.argument("path", required=False)
@click.option("--for", "folder", default=".", metavar="FOLDER", help="The notebook's folder. [default: .]")
@click.option("--target", metavar="PATH", help="Where the sandbox finds it. The default is the same path.")
@click.option("--rw", is_flag=True, help="Let the sandbox write there.")
@click.option("--remove", is_flag=True, help="Stop sharing PATH.")
@json_option
def mount(path: str | None, folder: str, target: str | None, rw: bool, remove: bool, as_json: bool) -> None:
    """Share a path with the sandboxes of a folder.

    PATH is read-only unless you pass --rw. It is shared from each sandbox's next start. Without PATH, list what is
    shared.
    """
    if not path and (target or rw or remove):
        raise click.UsageError("Name the PATH that those options are for.")

    fields = {"folder": folder, "source": path, "target": target, "mode": "rw" if rw else "ro", "remove": remove}
    show(MOUNT, call(MOUNT, fields, as_json), as_json)
    if path and not as_json:
        click.echo("Restart the kernel for that to take effect. Background jobs then end, and /tmp is emptied.")


encoding_option = click.option(
    "--encoding", type=click.Choice(["text", "base64"]), help="Treat the content as UTF-8 text or Base64, up to 8 MiB."
)


@click.command()
@sandbox_argument
@click.argument("path")
@click.option("--offset", type=int, help="How many lines to skip.")
@click.option("--limit", type=int, help="At most this many lines.")
@encoding_option
@json_option
def read(sandbox: str, path: str, as_json: bool, **options: Any) -> None:
    """Print a file of a sandbox.

    Without options, the file may have any size and hold any bytes.
    """
    fields = {"sandbox": sandbox, "path": path}
    printer = EventPrinter()
    given = {name: value for name, value in options.items() if value is not None}
    if given or as_json:
        reply = call(f.READ, {**fields, **given}, as_json)
        if as_json:
            show(f.READ, reply, as_json)
        else:
            printer(Event(stdout=reply.content.encode()))
        return
    bar = _ProgressBar(is_enabled=not sys.stdout.isatty())

    def on_event(event: Event) -> None:
        bar.total = event.total or bar.total
        printer(Event(progress=event.progress, stdout=event.stdout))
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
    """Create or replace a file in a sandbox.

    Its content is CONTENT, or else standard input, which may have any size and hold any bytes.
    """

    async def feed() -> AsyncIterator[bytes]:
        bar = _ProgressBar(is_enabled=True)
        source = os.fstat(sys.stdin.fileno())
        bar.total = source.st_size if stat.S_ISREG(source.st_mode) else 0
        async for piece in standard_input():
            yield piece
            bar.advance(len(piece))

    fields = {"sandbox": sandbox, "path": path}
    content = None if content == "-" else content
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
@click.option("--overwrite", is_flag=True, help="Replace existing files. The old ones are kept for 30 days.")
@json_option
def download(source: str, target: str | None, as_json: bool, **given: Any) -> None:
    """Copy a file or a folder out of a sandbox.

    TARGET is its path on this machine. The default is the same name, in the current folder. For a file, TARGET may be a
    folder to put it in.
    """
    fields = {**given, "source": source, "target": default_download_target(source) if target is None else target}
    show(f.DOWNLOAD, call(f.DOWNLOAD, fields, as_json), as_json)


class _ProgressBar:
    """A progress bar for bytes that pass through this process. It is redrawn once for each percent."""

    def __init__(self, is_enabled: bool) -> None:
        self.total = 0
        self._done = 0
        self._is_enabled = is_enabled
        self._printer = EventPrinter()

    def advance(self, size: int) -> None:
        before = self._done
        self._done = min(self._done + size, self.total)
        if self._is_enabled and self.total and before * 100 // self.total != self._done * 100 // self.total:
            self._printer(Event(done=self._done, total=self.total))


COMMANDS = (read, write, download, diff, apply, discard, mount)
