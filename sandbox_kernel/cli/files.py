"""The commands about a workspace: reviewing its changes, and sharing more with it."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..api.files import APPLY, DIFF, DISCARD, MOUNT, ReviewResult
from ..api.operation import Operation
from .terminal import call, json_option, sandbox_or_folder, show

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


COMMANDS = (diff, apply, discard, mount)
