"""`jupyter sandbox gateway`: stopping the gateway, and reading its log."""

import asyncio
import contextlib
import os

import click

from .. import client
from ..api.paths import RuntimePaths
from ..client.gateway_log import LogLine, LogReader
from ..errors import no_sandbox
from ..text import printable, quoted, wellformed
from .terminal import complete_sandbox, run

_POLL_SECONDS = 0.2
_MAX_LINE = 20_000


@click.group()
def gateway() -> None:
    """Manage the background process that owns the sandboxes.

    It starts when it is needed, and exits when it is idle.
    """


@gateway.command()
def stop() -> None:
    """Stop the gateway and end all its sandboxes.

    Your folders, and the workspaces of named sandboxes, stay.
    """
    click.echo("Stopped the gateway." if run(client.stop_gateways()) else "No gateway is running.")


@gateway.command()
@click.argument("sandbox", required=False, shell_complete=complete_sandbox)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines until Ctrl-C.")
def logs(sandbox: str | None, follow: bool) -> None:
    """Print the gateway's log, oldest lines first.

    The log has each state change and decision. SANDBOX limits it to one sandbox, given by its name, its id or its
    kernel's id. A name selects the latest sandbox that had it.

    This also works after the sandbox has ended or the gateway has exited, and it starts no gateway. If several
    gateways have run, as after an upgrade, their logs are merged by time.
    """
    run(_print_log(sandbox, follow))


async def _print_log(sandbox: str | None, follow: bool) -> None:
    paths = RuntimePaths.locate()
    paths.prepare()  # refuses a runtime folder that another user could write
    with contextlib.closing(LogReader(paths.runtime)) as reader:
        lines = reader.read(include_unfinished=not follow)
        sandbox_id = None if sandbox is None else _find_id(sandbox, lines, paths)
        if not _print(lines, sandbox_id) and not follow:
            about = "" if sandbox is None else f" about {quoted(sandbox)}"
            click.echo(f"The gateway has logged nothing{about}.", err=True)
        while follow:
            await asyncio.sleep(_POLL_SECONDS)
            _print(reader.read(), sandbox_id)


def _find_id(sandbox: str, lines: list[LogLine], paths: RuntimePaths) -> str:
    """Return a sandbox's id. An id that is in the log needs no history, which may be what is damaged."""
    if any(line.sandbox == sandbox for line in lines):
        return sandbox
    from ..store.history import History

    with contextlib.closing(History(paths)) as history:
        sandbox_id = history.latest_id(str(os.getuid()), wellformed(sandbox))
    if sandbox_id is None:
        raise no_sandbox(quoted(sandbox))
    return sandbox_id


def _print(lines: list[LogLine], sandbox_id: str | None) -> bool:
    """Print the lines about one sandbox, or all lines. Return True if there were any."""
    texts = [printable(line.text, _MAX_LINE) for line in lines if sandbox_id in (None, line.sandbox)]
    if texts:
        click.echo("\n".join(texts))
    return bool(texts)
