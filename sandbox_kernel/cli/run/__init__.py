"""`jupyter sandbox run`: executing an untrusted notebook, and reporting what it did.

nbclient is slow to import, so the other modules here are imported only when the command runs.
"""

import sys

import click

from ...policy import values
from ...policy.schema import DEFAULT_PROFILE
from ...policy.values import parse_duration
from .. import terminal


def _parse_timeout(context: click.Context, parameter: click.Parameter, text: str) -> float | None:
    try:
        return None if text.strip().lower() == "none" else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _check_rules(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    try:
        values.rules(list(texts))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return texts


def _check_profile(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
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
    help="Where to write the executed copy. The default is NAME.executed.ipynb, with a number if that exists.",
)
@click.option(
    "--allow-net",
    multiple=True,
    metavar="RULE",
    callback=_check_rules,
    help="A host to allow, or a preset such as @pip. May be repeated.",
)
@click.option(
    "--profile",
    callback=_check_profile,
    help="Give it what this profile in sandbox.toml sets, such as secrets or mounts. Nothing is inherited.",
)
@click.option("--kernel", metavar="NAME", help="A sandboxed kernelspec to use in place of Sandboxed Python.")
@click.option(
    "--timeout",
    default="10m",
    show_default=True,
    metavar="TIME",
    callback=_parse_timeout,
    help='The time limit of each cell, or "none".',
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
    """Run an untrusted notebook, and report what each cell did.

    The report lists the hosts that each cell tried, the files that it changed and the limits that it hit. The notebook
    gets a copy of its folder, whose changes wait for review. It has no network and no secret unless you give them.

    The exit status is 1 if a cell failed, 124 after a timeout, 125 if it could not be run, and 130 after Ctrl-C.
    """
    from . import execution, report

    options = execution.RunOptions(kernel, profile, allow_net, timeout, allow_errors)
    result = terminal.run(execution.execute(notebook, output, options), as_json, terminal.NOT_RUN)
    if as_json:
        terminal.print_json(result)
    else:
        click.echo(report.format_report(result))
    sys.exit(report.EXIT_STATUS[result.status])
