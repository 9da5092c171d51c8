"""The commands on sandboxes that need more than the table gives."""

import sys
from typing import Any

import click

from ..api import commands
from ..api.lifecycle import DESTROY, LIST
from ..text import printable
from .terminal import NOT_RUN, Runner, call, json_option, pairs, print_json, sandbox_argument, show, standard_input


@click.command("exec", cls=Runner)
@sandbox_argument
@click.argument("command", nargs=-1, required=True)
@click.option("--timeout", default="30s", show_default=True, metavar="TIME", help='Or "none".')
@click.option("--cwd", help="A folder in the sandbox. The workspace by default.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for this command. May be repeated.")
@click.option("-i", "--stdin", "live_input", is_flag=True, help="Pass standard input on.")
@json_option
def execute(command: tuple[str, ...], env: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Run COMMAND in SANDBOX, as in `exec demo -- ls -la`.

    A single word goes to a shell, so it may hold pipes. The exit status is the command's own, 124 after
    a timeout, or 125 if it could not be run.
    """
    fields = {
        **given,
        "command": list(command) if command[1:] else command[0],
        "env": pairs(env),
        "stream": not as_json,
    }
    result = call(commands.EXEC, fields, as_json, NOT_RUN, standard_input() if given["live_input"] else None)
    if as_json:
        print_json(result)
    elif result.timed_out:
        click.echo(f"The command was stopped after {result.duration:.3g} s. Pass --timeout to allow longer.", err=True)
    sys.exit(result.exit_code)


@click.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """List your sandboxes, those of running kernels included."""
    found = call(LIST, {}, as_json)
    show(LIST, found.sandboxes if as_json else found, as_json)


@click.command()
@sandbox_argument
@click.option("--wipe", is_flag=True, help="Remove its workspace too, if that is the sandbox's own.")
@json_option
def destroy(sandbox: str, wipe: bool, as_json: bool) -> None:
    """End SANDBOX. A folder of yours stays, as does its own workspace if you named it. A private copy goes."""
    farewell = call(DESTROY, {"sandbox": sandbox, "wipe": wipe}, as_json)
    for note in () if as_json else farewell.notes:
        click.echo(printable(note), err=True)
    print_json(farewell) if as_json else click.echo(printable(f"Destroyed {sandbox}"))


COMMANDS = (execute, list_all, destroy)
