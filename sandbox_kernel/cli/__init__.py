"""`jupyter sandbox`. A command is made from the table of operations, unless one of its name is written out."""

import sys
from typing import Any

import click

from .. import __version__
from ..api.operation import GROUPS
from ..api.operations import offered
from ..errors import unsupported_system
from . import admin, editor, files, kernelspecs, maintenance, mcp, network, previews, run, sandboxes, ssh
from .generated import command_for


class _Group(click.Group):
    """Only the command that is used is made."""

    def __init__(self, *arguments: Any, words: tuple[str, ...] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._operations = {op.words[-1]: op for op in offered("cli") if op.words[:-1] == words}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._operations})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._operations and cmd_name not in self.commands:
            self.add_command(command_for(self._operations[cmd_name]))
        return self.commands.get(cmd_name)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def _top() -> None:
    """Create and use sandboxes, and manage the sandboxed kernels. The sandbox `default` is created on first use."""


_WRITTEN = {"net": network.COMMANDS, "secrets": (network.set_one,)}
for _name, _about in GROUPS.items():
    _top.add_command(_Group(_name, list(_WRITTEN.get(_name, ())), help=_about, words=(_name,)))
for _area in (sandboxes, files, mcp, maintenance, admin):
    for _command in _area.COMMANDS:
        _top.add_command(_command)
_top.add_command(run.run)
_top.add_command(sandboxes.shell)
_top.add_command(ssh.ssh)
_top.add_command(previews.serve_previews)
_top.add_command(editor.code)
_top.add_command(kernelspecs.group)


def main() -> None:
    if refusal := unsupported_system():
        sys.exit(f"Error: {refusal}")
    _top(prog_name="jupyter sandbox", complete_var=maintenance.COMPLETE_VARIABLE)
