"""`jupyter sandbox serve` and `admin`: running and administering a Hub's shared gateway."""

import asyncio
import csv
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import click
import msgspec

from .. import client
from ..api import shared_gateway as api
from ..api.paths import RuntimePaths
from ..api.shared_gateway import SharedClient
from ..errors import SandboxError
from ..hostfs.settings_files import load_settings
from ..policy.remote_policy import REMOTE, USER_VARIABLE, SharedGateway, read_url
from ..policy.schema import DEFAULT_PROFILE
from ..policy.values import parse_duration
from ..store.store import Store
from ..store.write_history import GuestWriteHistory
from ..text import format_size, printable, quoted
from ..views.formatting import Table
from .terminal import json_option, print_json, run

T = TypeVar("T")

_user_option = click.option("--user", help="Only this user of the Hub.")


@click.command()
@click.option("--config", "path", required=True, type=click.Path(), help="The shared gateway's settings file.")
@click.option("--check", is_flag=True, help="Only check the settings, and list each group's profiles.")
@click.option("--debug", is_flag=True, help="Also log each state change and decision.")
def serve(path: str, check: bool, debug: bool) -> None:
    """Run the shared gateway of a JupyterHub, until it is stopped."""
    command = [sys.executable, "-P", "-m", "sandbox_kernel.shared_gateway", os.path.abspath(path)]
    if check:
        command.append("--check")
    if debug:
        command.append("--debug")
    os.execv(sys.executable, command)


def _parsed_by(parse: Callable[[str], T]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """Make a click callback that parses an option's value, or each value of a repeated option."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            if isinstance(value, tuple):
                return tuple(map(parse, value))
            return value and parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


_since_option = click.option(
    "--since",
    callback=_parsed_by(lambda text: max(0.0, time.time() - parse_duration(text))),
    help="How far back, such as 12h or 30d.",
)


@click.group()
@click.option(
    "--url",
    multiple=True,
    callback=_parsed_by(read_url),
    help="The shared gateway's address. Repeat it for each shard, in order.",
)
@click.option("--ca-file", type=click.Path(), help="The certificate authority that signed its certificate.")
@click.pass_context
def admin(context: click.Context, url: tuple[str, ...], ca_file: str | None) -> None:
    """Administer a Hub's shared gateway.

    These commands need an administrator's token in JUPYTERHUB_API_TOKEN. Without --url, they use the address under
    [remote] in sandbox.toml.
    """
    context.obj = SharedGateway(url, ca_file)


def _with_gateway(work: Callable[[SharedGateway], T], as_json: bool) -> T:
    """Call `work` with the shared gateway that --url or else the settings name. Exit if it fails."""

    def locate_and_work(given: SharedGateway) -> T:
        if given.url:
            return work(given)
        write_history = GuestWriteHistory(Store(RuntimePaths.locate()))
        settings, _ = load_settings(client.base_caller(), DEFAULT_PROFILE, {"engine": REMOTE}, write_history)
        configured = settings.shared or given
        return work(SharedGateway(configured.url, given.ca_file or configured.ca_file))

    return run(asyncio.to_thread(locate_and_work, click.get_current_context().obj), as_json)


def _call_all_shards(shared: SharedGateway, name: str, request: object, reply: type[list[T]]) -> list[T]:
    return [row for shard in SharedClient.all(shared, os.environ) for row in shard.call(name, request, reply)]


def _query(name: str, query: api.AdminQuery, reply: type[list[T]], as_json: bool) -> list[T]:
    """Return the rows of all shards for a query. Exit if it fails."""
    return _with_gateway(lambda shared: _call_all_shards(shared, name, query, reply), as_json)


def _show_table(
    items: Sequence[T], as_json: bool, if_empty: str, heading: str, row: Callable[[T], Sequence[object]]
) -> None:
    if as_json:
        print_json(items)
    else:
        click.echo(str(Table(heading.split(), list(map(row, items)))) if items else if_empty)


def _format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _show_running(sandboxes: Sequence[api.BoxSummary], as_json: bool) -> None:
    def row(box: api.BoxSummary) -> Sequence[object]:
        use = format_size(box.memory), f"{box.cpu_seconds:.0f}s", box.connections
        return box.id, box.user, box.group, box.profile, _format_time(box.started), *use

    _show_table(
        sandboxes, as_json, "No sandbox is running.", "ID USER GROUP PROFILE STARTED MEMORY CPU CONNECTIONS", row
    )


@admin.command("list")
@_user_option
@json_option
def list_all(user: str | None, as_json: bool) -> None:
    """List every user's running sandboxes."""
    _show_running(_query("sandboxes", api.AdminQuery(user=user), list[api.BoxSummary], as_json), as_json)


@admin.command()
@click.argument("sandbox", required=False)
@_user_option
@json_option
def stop(sandbox: str | None, user: str | None, as_json: bool) -> None:
    """Stop one sandbox by its id, or all of a user's, and list them.

    Their files are kept.
    """

    def work(shared: SharedGateway) -> list[api.BoxSummary]:
        stopped = _call_all_shards(shared, "stop", api.StopBoxes(sandbox=sandbox, user=user), list[api.BoxSummary])
        if sandbox and not stopped:
            hint = "`jupyter sandbox admin list` shows the ids. For all of a user's, give --user."
            raise SandboxError("not_found", f"No sandbox {quoted(sandbox)} is running.", hint)
        return stopped

    _show_running(_with_gateway(work, as_json), as_json)


@admin.command()
@_user_option
@_since_option
@json_option
def usage(user: str | None, since: float | None, as_json: bool) -> None:
    """Show what each user has used, counted in whole days (UTC)."""

    def row(use: api.UserUsage) -> Sequence[object]:
        traffic = format_size(use.sent), format_size(use.received)
        return use.user, use.starts, f"{use.cpu_seconds:.1f}s", f"{use.memory_hours:.3f}", *traffic

    found = _query("usage", api.AdminQuery(user=user, since=since or 0), list[api.UserUsage], as_json)
    _show_table(found, as_json, "Nothing has been used.", "USER STARTS CPU GIB-HOURS SENT RECEIVED", row)


@admin.command()
@_user_option
@_since_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of JSON Lines.")
def audit(user: str | None, since: float | None, as_csv: bool) -> None:
    """Export the audit log.

    It records starts, ends, connections, refusals, requests and answers.
    """

    def entries(shared: SharedGateway) -> Iterator[dict[str, Any]]:
        for shard in SharedClient.all(shared, os.environ):
            query = api.AdminQuery(user=user, since=since or 0)
            while page := shard.call("audit", query, list[api.AuditEntry]):
                yield from ({**msgspec.structs.asdict(entry), "time": _format_time(entry.time)} for entry in page)
                query.after = page[-1].number

    def work(shared: SharedGateway) -> None:
        table = csv.writer(sys.stdout)
        for number, entry in enumerate(entries(shared)):
            if as_csv:
                if number == 0:
                    table.writerow(entry.keys())
                table.writerow(map(_as_cell, entry.values()))
            else:
                click.echo(msgspec.json.encode(entry).decode())

    _with_gateway(work, as_json=False)


def _as_cell(value: object) -> str:
    """Format a value for CSV. Text that begins like a formula is quoted, because a spreadsheet would run it."""
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _show_requests(requests: Sequence[api.AccessRequestRecord], as_json: bool) -> None:
    def row(request: api.AccessRequestRecord) -> Sequence[object]:
        return request.user, request.rule, request.state, _format_time(request.time), request.by, request.reason

    _show_table(requests, as_json, "There is no request.", "USER RULE STATE TIME BY REASON", row)


@admin.command()
@_user_option
@click.option("--all", "answered", is_flag=True, help="Also list requests that were granted or rejected.")
@json_option
def requests(user: str | None, answered: bool, as_json: bool) -> None:
    """List users' requests for hosts beyond their ceilings.

    A request's reason was written by the user or by the user's code, so do not take it on trust.
    """
    found = _query("requests", api.AdminQuery(user=user), list[api.AccessRequestRecord], as_json)
    _show_requests([each for each in found if answered or each.state == "waiting"], as_json)


def _add_answer_command(name: str, about: str) -> None:
    @admin.command(name, help=about)
    @click.argument("user")
    @click.argument("rule")
    @json_option
    def answer(user: str, rule: str, as_json: bool) -> None:
        def work(shared: SharedGateway) -> api.AccessRequestRecord:
            shard = SharedClient.own(shared, {**os.environ, USER_VARIABLE: user})
            return shard.call(name, api.AnswerAccessRequest(user=user, rule=rule), api.AccessRequestRecord)

        _show_requests([_with_gateway(work, as_json)], as_json)


_add_answer_command("grant", "Add RULE to the ceiling of USER, whether or not it was requested.")
_add_answer_command("reject", "Reject the request of USER for RULE, or take back its grant.")

COMMANDS = (serve, admin)
