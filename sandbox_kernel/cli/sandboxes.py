"""The commands that act on sandboxes."""

import os
import sys

import click

from .. import client, views
from ..api import messages as m
from ..api import operations
from ..text import printable
from .terminal import Shower, json_option, print_json, profile_option, run, show_call

_NOT_RUN = 125


@click.command()
@click.argument("name")
@profile_option
@click.option(
    "--workspace",
    type=click.Path(),
    help="The folder to share, created if missing. Without it, the sandbox has its own.",
)
@click.option("--image", help='"host", or the name of an image.')
@click.option("--allow-net", multiple=True, metavar="RULE", help="Replaces the profile's list. May be repeated.")
@click.option("--memory", metavar="SIZE", help="Such as 512M or 4GiB.")
@click.option("--cpus", type=float)
@click.option("--lifetime", default="10m", show_default=True, metavar="TIME", help="When it ends by itself.")
@json_option
def create(
    name: str,
    profile: str,
    workspace: str | None,
    allow_net: tuple[str, ...],
    lifetime: str,
    as_json: bool,
    **keys: object,
) -> None:
    """Create a sandbox called NAME."""
    overrides = {key: value for key, value in keys.items() if value is not None}
    if allow_net:
        overrides["allow_net"] = list(allow_net)

    async def work() -> m.Status:
        with await client.connect() as connection:
            request = m.Create(
                caller=await client.describe_caller(connection, profile),
                name=name,
                profile=profile,
                workspace=workspace and os.path.abspath(os.path.expanduser(workspace)),
                overrides=overrides,
                lifetime=lifetime,
            )
            return await connection.call(operations.CREATE, request, Shower())

    status = run(work(), as_json)
    if as_json:
        print_json(status)
        return
    click.echo(printable(f"Created {status.name} on {status.engine} for {lifetime}, in {status.workspace}"))
    for note in status.notes:
        click.echo(printable(note), err=True)


@click.command("exec")
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", default="30s", show_default=True, metavar="TIME", help='Or "none".')
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
@json_option
def execute(name: str, command: tuple[str, ...], timeout: str, cwd: str | None, as_json: bool) -> None:
    """Run COMMAND in the sandbox NAME, as in `exec NAME -- ls -la`.

    A single word goes to a shell, so it may hold pipes. The exit status is the command's own, 124 after
    a timeout, or 125 if it could not be run.
    """
    request = m.Exec(
        sandbox=name,
        command=command[0] if len(command) == 1 else list(command),
        cwd=cwd,
        timeout=None if timeout.lower() == "none" else timeout,
        stream=not as_json,
    )
    result = run(client.call_sandbox(operations.EXEC, request, Shower()), as_json, _NOT_RUN)
    if as_json:
        print_json(result)
    elif result.timed_out:
        click.echo(f"The command was stopped after {timeout}. Pass --timeout to allow longer.", err=True)
    sys.exit(result.exit_code)


@click.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """List your sandboxes, those of running kernels included."""
    found = run(client.list_sandboxes(), as_json)
    if as_json:
        print_json(found)
    elif found:
        rows = [(s.name, s.state, s.profile, s.engine, s.image, f"{s.idle:.0f}s", s.workspace) for s in found]
        click.echo(views.table([("NAME", "STATE", "PROFILE", "ENGINE", "IMAGE", "IDLE", "WORKSPACE"), *rows]))
    else:
        click.echo("No sandboxes.")


@click.command()
@click.argument("name")
@json_option
def status(name: str, as_json: bool) -> None:
    """Show a sandbox's engine, folder, network and limits."""
    show_call(operations.STATUS, m.Addressed(sandbox=name), views.describe, as_json)


@click.command()
@click.argument("name")
def destroy(name: str) -> None:
    """End the sandbox NAME and remove what was installed in it. Its workspace stays."""
    for note in run(client.call_sandbox(operations.DESTROY, m.Addressed(sandbox=name))).notes:
        click.echo(printable(note), err=True)
    click.echo(printable(f"Destroyed {name}"))


COMMANDS = (create, execute, list_all, status, destroy)
