"""Running a Hub's shared gateway, and administering it."""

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
from ..api import shared_gateway as s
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
@click.option("--config", "path", required=True, type=click.Path(), help="The shared gateway's settings.")
@click.option("--check", is_flag=True, help="Only check the settings, and list each group's profiles.")
def serve(path: str, check: bool) -> None:
    """Run the shared gateway of a JupyterHub, until it is stopped."""
    command = [sys.executable, "-P", "-m", "sandbox_kernel.shared_gateway", os.path.abspath(path), *["--check"] * check]
    os.execv(sys.executable, command)


def _read(reader: Callable[[str], T]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def read(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
        try:
            return tuple(map(reader, given)) if isinstance(given, tuple) else given and reader(given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return read


_since_option = click.option(
    "--since",
    callback=_read(lambda text: max(0.0, time.time() - parse_duration(text))),
    help="How far back, such as 12h or 30d.",
)


@click.group()
@click.option("--url", multiple=True, callback=_read(read_url), help="Its address, once for each shard, in order.")
@click.option("--ca-file", type=click.Path(), help="The authority of its certificate.")
@click.pass_context
def admin(context: click.Context, url: tuple[str, ...], ca_file: str | None) -> None:
    """Administer a Hub's shared gateway, with a token in JUPYTERHUB_API_TOKEN.

    Without --url, the address is that under [remote] in sandbox.toml.
    """
    context.obj = SharedGateway(url, ca_file)


def _work(work: Callable[[SharedGateway], T], as_json: bool) -> T:
    def located(given: SharedGateway) -> T:
        if given.url:
            return work(given)
        marks = GuestWriteHistory(Store(RuntimePaths.locate()))
        found = load_settings(client.base_caller(), DEFAULT_PROFILE, {"engine": REMOTE}, marks)[0].shared or given
        return work(SharedGateway(found.url, given.ca_file or found.ca_file))

    return run(asyncio.to_thread(located, click.get_current_context().obj), as_json)


def _of_all(shared: SharedGateway, name: str, request: object, reply: type[list[T]]) -> list[T]:
    return [row for shard in SharedClient.all(shared, os.environ) for row in shard.call(name, request, reply)]


def _show(found: Sequence[T], as_json: bool, empty: str, heading: str, row: Callable[[T], Sequence[object]]) -> None:
    if as_json:
        print_json(found)
    else:
        click.echo(str(Table(heading.split(), list(map(row, found)))) if found else empty)


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _show_running(found: Sequence[s.BoxSummary], as_json: bool) -> None:
    def row(each: s.BoxSummary) -> Sequence[object]:
        use = format_size(each.memory), f"{each.cpu_seconds:.0f}s", each.connections
        return each.id, each.user, each.group, each.profile, _moment(each.started), *use

    _show(found, as_json, "No sandbox is running.", "ID USER GROUP PROFILE STARTED MEMORY CPU CONNECTIONS", row)


@admin.command("list")
@_user_option
@json_option
def list_all(user: str | None, as_json: bool) -> None:
    """List every user's running sandboxes."""
    _show_running(
        _work(lambda at: _of_all(at, "sandboxes", s.AdminQuery(user=user), list[s.BoxSummary]), as_json), as_json
    )


@admin.command()
@click.argument("sandbox", required=False)
@_user_option
@json_option
def stop(sandbox: str | None, user: str | None, as_json: bool) -> None:
    """Stop a sandbox by its id, or all of a user's, and list them. Their files are kept."""

    def work(shared: SharedGateway) -> list[s.BoxSummary]:
        if (
            not (found := _of_all(shared, "stop", s.StopBoxes(sandbox=sandbox, user=user), list[s.BoxSummary]))
            and sandbox
        ):
            hint = "`jupyter sandbox admin list` shows the ids. For all of a user's, give --user."
            raise SandboxError("not_found", f"No sandbox {quoted(sandbox)} is running.", hint)
        return found

    _show_running(_work(work, as_json), as_json)


@admin.command()
@_user_option
@_since_option
@json_option
def usage(user: str | None, since: float | None, as_json: bool) -> None:
    """Show what each user has used, in whole days of UTC."""

    def row(use: s.UserUsage) -> Sequence[object]:
        traffic = format_size(use.sent), format_size(use.received)
        return use.user, use.starts, f"{use.cpu_seconds:.1f}s", f"{use.memory_hours:.3f}", *traffic

    found = _work(
        lambda at: _of_all(at, "usage", s.AdminQuery(user=user, since=since or 0), list[s.UserUsage]), as_json
    )
    _show(found, as_json, "Nothing has been used.", "USER STARTS CPU GIB-HOURS SENT RECEIVED", row)


@admin.command()
@_user_option
@_since_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, and not JSON Lines.")
def audit(user: str | None, since: float | None, as_csv: bool) -> None:
    """Export the audit: starts, ends, connections, refusals, requests and answers."""

    def entries(shared: SharedGateway) -> Iterator[dict[str, Any]]:
        for shard in SharedClient.all(shared, os.environ):
            among = s.AdminQuery(user=user, since=since or 0)
            while page := shard.call("audit", among, list[s.AuditEntry]):
                yield from ({**msgspec.structs.asdict(entry), "time": _moment(entry.time)} for entry in page)
                among.after = page[-1].number

    def work(shared: SharedGateway) -> None:
        table = csv.writer(sys.stdout)
        for number, entry in enumerate(entries(shared)):
            if as_csv:
                table.writerows([*[entry.keys()] * (number == 0), map(_as_cell, entry.values())])
            else:
                click.echo(msgspec.json.encode(entry).decode())

    _work(work, as_json=False)


def _as_cell(value: object) -> str:
    """A spreadsheet would run text that begins like a formula."""
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _show_appeals(found: Sequence[s.AccessRequestRecord], as_json: bool) -> None:
    def row(each: s.AccessRequestRecord) -> Sequence[object]:
        return each.user, each.rule, each.state, _moment(each.time), each.by, each.reason

    _show(found, as_json, "There is no request.", "USER RULE STATE TIME BY REASON", row)


@admin.command()
@_user_option
@click.option("--all", "answered", is_flag=True, help="Also those that have been granted or rejected.")
@json_option
def requests(user: str | None, answered: bool, as_json: bool) -> None:
    """List users' requests for hosts beyond their ceilings. A reason is a user's, or their code's, own words."""
    found = _work(lambda at: _of_all(at, "requests", s.AdminQuery(user=user), list[s.AccessRequestRecord]), as_json)
    _show_appeals([each for each in found if answered or each.state == "waiting"], as_json)


def _answer(name: str, about: str) -> None:
    @admin.command(name, help=about)
    @click.argument("user")
    @click.argument("rule")
    @json_option
    def answer(user: str, rule: str, as_json: bool) -> None:
        def work(shared: SharedGateway) -> s.AccessRequestRecord:
            shard = SharedClient.own(shared, {**os.environ, USER_VARIABLE: user})
            return shard.call(name, s.AnswerAccessRequest(user=user, rule=rule), s.AccessRequestRecord)

        _show_appeals([_work(work, as_json)], as_json)


_answer("grant", "Add a rule to one user's ceiling, asked for or not.")
_answer("reject", "Turn down a user's request, or take back a grant.")

COMMANDS = (serve, admin)
