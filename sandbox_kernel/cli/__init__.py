"""`jupyter sandbox`.

Most commands are generated from the table of operations. A command that is written by hand replaces the generated one
of the same name. Import slow packages inside the command that needs them, so that the rest start quickly.
"""

import sys
from typing import Any

import click

from .. import __version__
from ..api.operation import GROUPS
from ..api.operations import offered
from ..errors import unsupported_system
from . import admin, editor, files, gateway, kernelspecs, maintenance, mcp, network, previews, run, sandboxes, ssh
from .generated import command_for

COMMANDS_BY_TASK = {
    "Everyday commands": ("list", "create", "exec", "shell", "run", "net", "secrets", "status", "destroy", "doctor"),
    "Code, jobs and packages": (
        "run-code",
        "install",
        "git",
        "env",
        "bg",
        "ps",
        "logs",
        "kill",
        "terminate",
        "history",
    ),
    "Files": ("ls", "read", "write", "mkdir", "mv", "rm", "upload", "download", "sync"),
    "Review and shared folders": ("diff", "apply", "discard", "mount", "trust-link"),
    "Ports and editors": ("ports", "preview", "unpreview", "expose", "unexpose", "ssh", "code"),
    "Lifetime and copies": ("extend", "reset", "clone", "spawn", "children"),
    "Snapshots, volumes and images": ("snapshot", "undo", "volume", "image", "promote", "prune"),
    "AI agents": ("mcp", "share", "unshare"),
    "Monitoring": ("stats", "health", "events", "usage", "info", "metrics"),
    "Set-up and administration": ("kernelspec", "completion", "gateway", "serve", "serve-previews", "admin"),
}
"""The sections of `jupyter sandbox --help`, in order. Each command is in exactly one."""

_EXAMPLES = {
    "env": ("env set demo LOG_LEVEL=debug",),
    "git": ("git clone demo https://git.example.org/team/project",),
    "image": ("image build my-image ./my-folder", "create demo --image my-image"),
    "net": ("net log demo", "net allow demo example.org"),
    "secrets": ("secrets set demo API_KEY --host api.example.org",),
    "snapshot": ("snapshot save demo before-upgrade", "snapshot restore demo before-upgrade"),
    "sync": ("sync start demo ./src",),
    "volume": ("volume create models", "create demo --volumes /models=models"),
}
"""The command lines that end each group's help."""


class _OperationGroup(click.Group):
    """A group with a command for each operation whose name begins with `words`. Each is generated on first use."""

    def __init__(self, *arguments: Any, words: tuple[str, ...] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._operations = {op.words[-1]: op for op in offered("cli") if op.words[:-1] == words}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._operations})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._operations and cmd_name not in self.commands:
            self.add_command(command_for(self._operations[cmd_name]))
        return self.commands.get(cmd_name)


class _TopGroup(_OperationGroup):
    """The top command, whose help lists the commands by task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for task, names in COMMANDS_BY_TASK.items():
            rows = []
            for name in names:
                if command := self.get_command(ctx, name):
                    # Given this much room, click returns the whole first sentence, and `write_dl` wraps it.
                    rows.append((name.ljust(width), command.get_short_help_str(limit=200)))
            with formatter.section(task):
                formatter.write_dl(rows)


@click.group(cls=_TopGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def _top() -> None:
    """Create and use sandboxes, and manage the sandboxed kernels.

    Most commands take a sandbox first: its name, its id, or its kernel's id. The sandbox `default` is created on first
    use. Run `jupyter sandbox COMMAND --help` for a command's arguments. For example:

    \b
      jupyter sandbox create demo --workspace .
      jupyter sandbox exec demo -- python --version
      jupyter sandbox destroy demo
    """


def _epilog(group: str) -> str:
    # The line with \b keeps click from joining the lines after it.
    lines = [f"  jupyter sandbox {line}" for line in _EXAMPLES.get(group, ())]
    return "\n".join(["\b", "For example:", *lines]) if lines else ""


_HANDWRITTEN = {"net": network.NET_COMMANDS, "secrets": (network.set_secret,)}
for _name, _help in GROUPS.items():
    _commands = list(_HANDWRITTEN.get(_name, ()))
    _top.add_command(_OperationGroup(_name, _commands, help=_help, epilog=_epilog(_name), words=(_name,)))
for _module in (sandboxes, files, maintenance, admin):
    for _command in _module.COMMANDS:
        _top.add_command(_command)
_top.add_command(mcp.mcp)
_top.add_command(run.run)
_top.add_command(gateway.gateway)
_top.add_command(ssh.ssh)
_top.add_command(previews.serve_previews)
_top.add_command(editor.code)
_top.add_command(kernelspecs.group)


def main() -> None:
    if refusal := unsupported_system():
        sys.exit(f"Error: {refusal}")
    _top(prog_name="jupyter sandbox", complete_var=maintenance.COMPLETE_VARIABLE)
