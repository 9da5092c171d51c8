"""`jupyter sandbox`."""

import click

from .. import __version__
from . import files, kernelspecs, network, sandboxes, secrets, upkeep


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def _group() -> None:
    """Create and use sandboxes, and manage the sandboxed kernels."""


for _command in (
    *sandboxes.COMMANDS,
    *files.COMMANDS,
    *upkeep.COMMANDS,
    kernelspecs.group,
    network.group,
    secrets.group,
):
    _group.add_command(_command)


def main() -> None:
    _group(prog_name="jupyter sandbox")
