"""`jupyter sandbox secrets set`."""

import os
import sys

import click

from ..api.network import SECRETS_SET
from ..text import wellformed
from .terminal import call, json_option, show


@click.command("set")
@click.argument("name")
@click.argument("variable")
@click.option(
    "--host", "hosts", multiple=True, help="Where it may go. Leave all of these out to change the value alone."
)
@click.option("--header", "headers", multiple=True, help="Where it may be, besides the usual credential headers.")
@click.option("--method", "methods", multiple=True, help="Only in requests with this method.")
@click.option("--path", "paths", multiple=True, help="Only at or below this path.")
@click.option("--query", is_flag=True, help="In the query too.")
@click.option("--body", is_flag=True, help="In the body too.")
@click.option("--from-env", metavar="VARIABLE", help="Take the value from there, and not from standard input.")
@json_option
def set_one(
    name: str, variable: str, from_env: str | None, query: bool, body: bool, as_json: bool, **lists: tuple[str, ...]
) -> None:
    """Set or rotate the secret that VARIABLE stands for in the sandbox NAME.

    The value is asked for, or read from standard input. It is never an argument, which others could see.
    """
    if "=" in variable:
        raise click.UsageError("Give the variable's name alone. The value comes from standard input or --from-env.")
    if from_env and from_env not in os.environ:
        raise click.UsageError("The variable that --from-env names is not set.")
    if from_env:
        value = wellformed(os.environ[from_env])
    elif sys.stdin.isatty():
        value = click.prompt("Value", hide_input=True, err=True)
    else:
        value = sys.stdin.buffer.read(1 << 20).decode("utf-8-sig", "replace")
    fields = {"sandbox": name, "name": variable, "value": value, "query": query, "body": body, **lists}
    show(SECRETS_SET, call(SECRETS_SET, fields, as_json), as_json)
