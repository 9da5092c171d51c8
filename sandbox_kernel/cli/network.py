"""The `net` and `secrets` commands that are written by hand."""

import contextlib
import os
import sys
from typing import Any

import click
import msgspec

from .. import client
from ..api.lifecycle import LIST
from ..api.network import MAX_LOG_ENTRIES, NET_LOG, NET_STATUS, NET_SUGGEST, SECRETS_SET
from ..errors import SandboxError
from ..text import wellformed
from ..views import network
from .terminal import call, json_option, print_json, run, sandbox_argument, sandbox_or_folder, show


@click.command("set")
@sandbox_argument
@click.argument("variable")
@click.option(
    "--host",
    "hosts",
    multiple=True,
    help="A host that may get the value. May be repeated. Without any, only the value changes.",
)
@click.option("--header", "headers", multiple=True, help="Another header that may carry it. May be repeated.")
@click.option("--method", "methods", multiple=True, help="Send it only in requests with this method.")
@click.option("--path", "paths", multiple=True, help="Send it only in requests at or below this path.")
@click.option("--query", is_flag=True, help="Also replace the placeholder in the URL's query.")
@click.option("--body", is_flag=True, help="Also replace the placeholder in the request's body.")
@click.option("--from-env", metavar="VARIABLE", help="Take the value from this environment variable of yours.")
@json_option
def set_secret(
    sandbox: str, variable: str, from_env: str | None, query: bool, body: bool, as_json: bool, **lists: tuple[str, ...]
) -> None:
    """Add or rotate a secret.

    The code sees a placeholder in the environment variable VARIABLE. The real value replaces it in requests to the
    secret's hosts.

    You are asked for the value, or it is read from standard input. It is never an argument, because other users can see
    those.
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
    fields = {"sandbox": sandbox, "name": variable, "value": value, "query": query, "body": body, **lists}
    show(SECRETS_SET, call(SECRETS_SET, fields, as_json), as_json)


_where_argument = click.argument("where", required=False)


@click.command()
@json_option
def requests(as_json: bool) -> None:
    """List the access requests of all your sandboxes."""
    statuses = run(_network_statuses(), as_json)
    if as_json:
        print_json([{"sandbox": status["sandbox"], **request} for status in statuses for request in status["requests"]])
    else:
        click.echo(network.requests(statuses))


async def _network_statuses() -> list[dict[str, Any]]:
    statuses = []
    with client.Session() as session:
        for sandbox in (await session.invoke(LIST, {})).sandboxes:
            with contextlib.suppress(SandboxError):  # it is starting, or has just ended
                statuses.append(await session.invoke(NET_STATUS, {"sandbox": sandbox.id}))
    return list(msgspec.to_builtins(statuses))


@click.command()
@_where_argument
@click.option(
    "--limit",
    type=click.IntRange(1, MAX_LOG_ENTRIES),
    help="How many of the latest entries to show. The default is 1000, or all with --jsonl.",
)
@click.option("--jsonl", is_flag=True, help="Print one JSON object on each line.")
@json_option
def log(where: str | None, limit: int | None, jsonl: bool, as_json: bool) -> None:
    """Show the connections that each cell made or tried.

    WHERE is a sandbox, even one that has ended, or a folder. The default is the current folder.
    """
    fields = {**sandbox_or_folder(where or os.curdir), "limit": limit or (MAX_LOG_ENTRIES if jsonl else 1000)}
    net_log = call(NET_LOG, fields, as_json or jsonl)
    if jsonl:
        click.echo(msgspec.json.Encoder().encode_lines(net_log.entries).decode(), nl=False)
    else:
        show(NET_LOG, net_log, as_json)


@click.command()
@_where_argument
@json_option
def suggest(where: str | None, as_json: bool) -> None:
    """Draft a profile from the connections that were made or tried.

    WHERE is a sandbox, even one that has ended, or a folder. The default is the current folder.
    """
    show(NET_SUGGEST, call(NET_SUGGEST, sandbox_or_folder(where or os.curdir), as_json), as_json)


NET_COMMANDS = (requests, log, suggest)
