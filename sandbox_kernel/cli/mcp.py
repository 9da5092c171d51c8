"""`jupyter sandbox mcp`."""

import click

COMMANDS: tuple[click.Command, ...] = ()
