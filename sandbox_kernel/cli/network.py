"""The `net` commands that need more than the table gives."""

import contextlib
import os
from typing import Any

import click
import msgspec

from .. import client
from ..api.lifecycle import LIST
from ..api.network import MAX_LOG_ENTRIES, NET_LOG, NET_STATUS, NET_SUGGEST
from ..errors import SandboxError
from ..views import network
from .terminal import call, json_option, print_json, run, sandbox_or_folder, show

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
