"""The command line. nbclient takes long to import, so only a run does that."""

import sys

import click

from ...policy import values
from ...policy.schema import DEFAULT_PROFILE
from ...policy.values import parse_duration
from .. import terminal


def _seconds(context: click.Context, parameter: click.Parameter, text: str) -> float | None:
    try:
        return None if text.strip().lower() == "none" else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _rules(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    try:
        values.rules(list(texts))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return texts


def _profile(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    if name == DEFAULT_PROFILE:
        raise click.BadParameter(
            "a run gets nothing of the default profile's. Give it --allow-net, or a profile of its own."
        )
    return name


@click.command()
@click.argument("notebook", type=click.Path(readable=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),
    help="Where the executed copy goes. By default NAME.executed.ipynb, numbered if that is taken.",
)
@click.option(
    "--allow-net",
    multiple=True,
    metavar="RULE",
    callback=_rules,
    help="A host, or a preset such as @pip. May be repeated.",
)
@click.option(
    "--profile",
    callback=_profile,
    help="Give it what this profile in sandbox.toml sets itself, such as secrets or mounts.",
)
@click.option("--kernel", metavar="NAME", help="A sandboxed kernelspec to use in place of Sandboxed Python.")
@click.option(
    "--timeout", default="10m", show_default=True, metavar="TIME", callback=_seconds, help='For each cell, or "none".'
)
@click.option("--allow-errors", is_flag=True, help="Go on after a cell fails or times out.")
@terminal.json_option
def run(
    notebook: str,
    output: str | None,
    allow_net: tuple[str, ...],
    profile: str | None,
    kernel: str | None,
    timeout: float | None,
    allow_errors: bool,
    as_json: bool,
) -> None:
    """Execute an untrusted NOTEBOOK, and report the hosts, files and limits of each cell.

    It gets a copy of its folder, whose changes wait for review, and no network or secret unless you give them.
    The exit status is 1 if a cell failed, 124 after a timeout, 125 if it could not be run, and 130 after Ctrl-C.
    """
    from . import execution, report

    terms = execution.RunOptions(kernel, profile, allow_net, timeout, allow_errors)
    found = terminal.run(execution.execute(notebook, output, terms), as_json, terminal.NOT_RUN)
    terminal.print_json(found) if as_json else click.echo(report.in_words(found))
    sys.exit(report.EXIT_STATUS[found.status])
