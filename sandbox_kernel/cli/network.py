"""`jupyter sandbox net`."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import click
import msgspec

from .. import client, net_views, views
from ..api import messages as m
from ..api import network as n
from ..api import operations
from ..errors import SandboxError
from ..text import printable
from .terminal import json_option, print_json, run, sandbox_or_folder, show_call

_name = click.argument("name")
_rules = click.argument("rules", nargs=-1, required=True)
_where = click.argument("where", required=False)


def _scope_option(*choices: str) -> Callable[[Callable[..., None]], Any]:
    text = "How long it holds. A folder's grants go to its later sandboxes of the same profile."
    return click.option("--for", "scope", type=click.Choice(choices), default="sandbox", show_default=True, help=text)


@click.group("net")
def group() -> None:
    """Show and change what a running sandbox may reach."""


@group.command()
@_name
@json_option
def status(name: str, as_json: bool) -> None:
    """Show a sandbox's rules, open connections and requests."""
    show_call(operations.NET_STATUS, m.Addressed(sandbox=name), net_views.status, as_json)


@group.command()
@_name
@_rules
@_scope_option("sandbox", "folder")
@json_option
def allow(name: str, rules: tuple[str, ...], scope: Any, as_json: bool) -> None:
    """Allow RULES at once, within the ceiling."""
    show_call(operations.NET_ALLOW, n.Allow(sandbox=name, rules=list(rules), scope=scope), net_views.changed, as_json)


def _taking_rules(verb: str, text: str) -> None:
    @group.command(verb, help=text)
    @_name
    @_rules
    @json_option
    def command(name: str, rules: tuple[str, ...], as_json: bool) -> None:
        request = n.Rules(sandbox=name, rules=list(rules))
        show_call(operations.OPERATIONS[f"net-{verb}"], request, net_views.changed, as_json)


_taking_rules("revoke", "Take RULES from this sandbox, and close their connections.")
_taking_rules("deny", "Revoke RULES, and forget the folder's grants of them.")


@group.command()
@_name
@json_option
def lock(name: str, as_json: bool) -> None:
    """Take the network away for the rest of the sandbox's life. It cannot be undone."""
    show_call(operations.NET_LOCK, m.Addressed(sandbox=name), net_views.changed, as_json)


@group.command()
@_name
@click.argument("rule")
@click.option("--reason", default="", help="Shown to whoever answers.")
@json_option
def request(name: str, rule: str, reason: str, as_json: bool) -> None:
    """Ask for RULE, as the sandbox's own code can."""
    show_call(operations.NET_REQUEST, n.Ask(sandbox=name, rule=rule, reason=reason), net_views.changed, as_json)


@group.command()
@json_option
def requests(as_json: bool) -> None:
    """List what your sandboxes have asked for."""

    async def work() -> list[dict[str, Any]]:
        found = []
        for sandbox in await client.list_sandboxes():
            with contextlib.suppress(SandboxError):  # it is starting, or has just ended
                found.append(await client.call_sandbox(operations.NET_STATUS, m.Addressed(sandbox=sandbox.id)))
        return list(msgspec.to_builtins(found))

    statuses = run(work(), as_json)
    if as_json:
        print_json([{"sandbox": status["sandbox"], **one} for status in statuses for one in status["requests"]])
    else:
        click.echo(net_views.requests(statuses))


@group.command()
@_name
@click.argument("rule")
@_scope_option("once", "sandbox", "folder")
@json_option
def grant(name: str, rule: str, scope: Any, as_json: bool) -> None:
    """Grant the request for RULE. Connections that wait for it go on."""
    show_call(operations.NET_GRANT, n.Grant(sandbox=name, rule=rule, scope=scope), net_views.changed, as_json)


@group.command()
@_name
@click.argument("rule")
@json_option
def reject(name: str, rule: str, as_json: bool) -> None:
    """Turn down the request for RULE. The sandbox cannot ask for it again."""
    show_call(operations.NET_REJECT, n.Reject(sandbox=name, rule=rule), net_views.changed, as_json)


@group.command()
@click.argument("folder", default=os.curdir)
@click.option("--remove", multiple=True, metavar="RULE", help="Forget it. May be repeated.")
@json_option
def grants(folder: str, remove: tuple[str, ...], as_json: bool) -> None:
    """List what was allowed for FOLDER: this one by default."""
    asked = n.ChangeGrants(folder=os.path.abspath(os.path.expanduser(folder)), remove=list(remove))
    found = run(client.call_gateway(operations.NET_GRANTS, asked), as_json)
    if as_json:
        print_json(found)
    else:
        rows = [("PROFILE", "RULE"), *map(msgspec.structs.astuple, found.grants)]
        click.echo(views.table(rows) if found.grants else printable(f"{found.folder} has no grants."))


@group.command()
@_where
@click.option("--limit", type=click.IntRange(1, 200_000), help="Only the latest entries: 1000, or all with --jsonl.")
@click.option("--jsonl", is_flag=True, help="Print one JSON object on each line.")
@json_option
def log(where: str | None, limit: int | None, jsonl: bool, as_json: bool) -> None:
    """Show each cell's connections. WHERE is a sandbox, even one that has ended, or a folder: this one by default."""
    asked = n.ReadLog(**sandbox_or_folder(where or os.curdir), limit=limit or (200_000 if jsonl else 1000))
    found = run(client.call_gateway(operations.NET_LOG, asked), as_json or jsonl)
    if jsonl:
        click.echo(msgspec.json.Encoder().encode_lines(found.entries).decode(), nl=False)
    else:
        print_json(found) if as_json else click.echo(net_views.log(msgspec.to_builtins(found)))


@group.command()
@_where
@json_option
def suggest(where: str | None, as_json: bool) -> None:
    """Draft a profile from what was used. WHERE is as for `log`."""
    found = run(
        client.call_gateway(operations.NET_SUGGEST, m.Lasting(**sandbox_or_folder(where or os.curdir))), as_json
    )
    print_json(found) if as_json else click.echo(found.toml)
