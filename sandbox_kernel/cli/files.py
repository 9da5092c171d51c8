"""The commands about a workspace: reviewing its changes, and sharing more with it."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec

from .. import client, views
from ..api import messages as m
from ..api import operations
from ..text import printable
from .terminal import json_option, print_json, run, sandbox_or_folder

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
    found = run(client.call_gateway(operations.DIFF, m.Pending(**_addressing(where, paths))), as_json)
    print_json(found) if as_json else click.echo(views.diff(msgspec.to_builtins(found)))


@click.command()
@_pending_arguments
@click.option("--force", is_flag=True, help="Overwrite files that have changed outside the sandbox too.")
@click.option("--as-shown", metavar="TOKEN", help="Apply nothing unless the changes are still those of that diff.")
def apply(where: str | None, paths: tuple[str, ...], as_json: bool, force: bool, as_shown: str | None) -> None:
    """Write changes to the real folder: all, or PATHS. Exits with 1 if any is left out."""
    request = m.Apply(**_addressing(where, paths), force=force, as_shown=as_shown)
    _conclude(run(client.call_gateway(operations.APPLY, request), as_json), "apply", as_json)


@click.command()
@_pending_arguments
def discard(where: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Drop changes that wait for review: all, or PATHS."""
    request = m.Pending(**_addressing(where, paths))
    _conclude(run(client.call_gateway(operations.DISCARD, request), as_json), "discard", as_json)


def _conclude(outcome: m.Settled, verb: str, as_json: bool) -> None:
    print_json(outcome) if as_json else click.echo(views.settled(msgspec.to_builtins(outcome), verb))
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

    async def work() -> m.Mounts:
        with await client.connect() as connection:
            request = m.ChangeMounts(
                caller=await client.describe_caller(connection, "default", with_secrets=False),
                folder=os.path.abspath(os.path.expanduser(folder)),
                source=path and os.path.abspath(os.path.expanduser(path)),
                target=target,
                mode="rw" if rw else "ro",
                remove=remove,
            )
            return await connection.call(operations.MOUNT, request)

    found = run(work(), as_json)
    if as_json:
        print_json(found)
        return
    click.echo(printable(f"Sandboxes in {found.folder} {'also get:' if found.mounts else 'get no more mounts.'}"))
    if found.mounts:
        click.echo(views.table([("SOURCE", "TARGET", "MODE"), *map(msgspec.structs.astuple, found.mounts)]))
    if path:
        click.echo("Restart the kernel for that to take effect.")


COMMANDS = (diff, apply, discard, mount)
