"""The commands on files that need more than the table gives."""

import click

COMMANDS: tuple[click.Command, ...] = ()
