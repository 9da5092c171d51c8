"""The `net` commands that need more than the table gives."""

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
from .terminal import call, json_option, print_json, run, sandbox_or_folder, show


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


_where = click.argument("where", required=False)


@click.command()
@json_option
def requests(as_json: bool) -> None:
    """List what your sandboxes have asked for."""

    async def work() -> list[dict[str, Any]]:
        found = []
        with client.Session() as session:
            for sandbox in (await session.invoke(LIST, {})).sandboxes:
                with contextlib.suppress(SandboxError):  # it is starting, or has just ended
                    found.append(await session.invoke(NET_STATUS, {"sandbox": sandbox.id}))
        return list(msgspec.to_builtins(found))

    statuses = run(work(), as_json)
    if as_json:
        print_json([{"sandbox": status["sandbox"], **one} for status in statuses for one in status["requests"]])
    else:
        click.echo(network.requests(statuses))


@click.command()
@_where
@click.option(
    "--limit", type=click.IntRange(1, MAX_LOG_ENTRIES), help="Only the latest entries: 1000, or all with --jsonl."
)
@click.option("--jsonl", is_flag=True, help="Print one JSON object on each line.")
@json_option
def log(where: str | None, limit: int | None, jsonl: bool, as_json: bool) -> None:
    """Show each cell's connections. WHERE is a sandbox, even one that has ended, or a folder: this one by default."""
    fields = {**sandbox_or_folder(where or os.curdir), "limit": limit or (MAX_LOG_ENTRIES if jsonl else 1000)}
    found = call(NET_LOG, fields, as_json or jsonl)
    if jsonl:
        click.echo(msgspec.json.Encoder().encode_lines(found.entries).decode(), nl=False)
    else:
        show(NET_LOG, found, as_json)


@click.command()
@_where
@json_option
def suggest(where: str | None, as_json: bool) -> None:
    """Draft a profile from what was used. WHERE is as for `log`."""
    show(NET_SUGGEST, call(NET_SUGGEST, sandbox_or_folder(where or os.curdir), as_json), as_json)


COMMANDS = (requests, log, suggest)
