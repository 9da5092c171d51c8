"""`jupyter sandbox`.

Most commands are generated from the table of operations. A command that is written by hand replaces the generated one
of the same name. Import slow packages inside the command that needs them, so that the rest start quickly.
"""

import os
import sys
from typing import Any

import click

from .. import __version__
from ..api.messages import Addressed, HistoricalRequest
from ..api.operation import GROUPS, FieldInfo, Operation, field_descriptions, fields
from ..api.operations import offered
from ..errors import unsupported_system
from ..magics.syntax import option
from ..text import printable
from . import admin, editor, files, kernelspecs, maintenance, mcp, network, previews, run, sandboxes, ssh
from .terminal import PassThroughCommand, call, complete_sandbox, pairs, read_input, sandbox_or_folder, show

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

_TYPES = {"integer": int, "number": float}
_METAVARS = {"allow_net": "RULE", "capacity": "SIZE", "lifetime": "TIME", "memory": "SIZE", "timeout": "TIME"}


def _command_for(operation: Operation[Any, Any]) -> click.Command:
    """Return a command with the operation's arguments, options and help, which calls it and shows the reply."""
    field_by_name = {field.name: field for field in fields(operation.request) if field.kind != "other"}
    descriptions = field_descriptions(operation.request)
    positional = [name for name in (*operation.positional, operation.text) if name]
    parameters: list[click.Parameter] = []
    takes_a_folder = issubclass(operation.request, HistoricalRequest)
    if issubclass(operation.request, Addressed):
        parameters.append(click.Argument(["sandbox"], required=not takes_a_folder, shell_complete=complete_sandbox))
    parameters += [_argument(field_by_name[name], is_text=name == operation.text) for name in positional]
    parameters += [
        _option(field, descriptions.get(name, ""))
        for name, field in field_by_name.items()
        if name not in ("sandbox", *positional)
    ]
    parameters.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the reply as JSON."))

    def callback(as_json: bool, **given: Any) -> None:
        values: dict[str, Any] = {
            name: pairs(value) if field_by_name[name].kind == "pairs" else value
            for name, value in given.items()
            if value not in (None, ())
        }
        if takes_a_folder and "folder" not in values:
            if "sandbox" not in values:
                raise click.UsageError("Give a sandbox, or --folder.")
            values |= sandbox_or_folder(values["sandbox"])
        if operation.text:
            words = list(given[operation.text])
            if words == ["-"] or (not words and field_by_name[operation.text].required):
                values[operation.text] = read_input()
            elif words:
                values[operation.text] = words if words[1:] and operation.text == "command" else " ".join(words)
        if "stream" in operation.request.__struct_fields__:
            values["stream"] = not as_json or operation.name == "events"  # events stream as JSON
        reply = call(operation, values, as_json)
        show(operation, reply, as_json)
        if operation.name == "create" and not as_json:
            for note in reply.notes:
                click.echo(printable(note), err=True)
        sys.exit(_exit_status(reply))

    paragraphs = [_describe(field_by_name[name], descriptions[name]) for name in positional if name in descriptions]
    if operation.text:
        paragraphs.append(f"{operation.text.upper()} may be -, for standard input.")
    text = "\n\n".join([operation.summary, *paragraphs])
    command_class = PassThroughCommand if operation.text == "command" else click.Command
    return command_class(operation.words[-1], params=parameters, callback=callback, help=text)


def _describe(argument: FieldInfo, text: str) -> str:
    paragraph = f"{argument.name.upper()}: {text}"
    if argument.choices:
        paragraph += f" One of {', '.join(argument.choices)}."
    return paragraph


def _argument(field: FieldInfo, is_text: bool) -> click.Argument:
    is_many = is_text or field.kind in ("texts", "pairs")
    return click.Argument(
        [field.name],
        nargs=-1 if is_many else 1,
        required=field.required and not is_text,
        type=_type(field),
        metavar=field.name.upper() if field.choices and field.required else None,
    )


def _option(field: FieldInfo, text: str) -> click.Option:
    name = option(vars(field))
    if field.kind == "flag":
        return click.Option(
            [f"{name}/--no-{name[2:]}" if field.default else name, field.name], is_flag=True, default=None, help=text
        )
    is_many = field.kind in ("texts", "pairs")
    if is_many:
        text += " May be repeated."
    elif isinstance(field.default, float):
        text += f" [default: {field.default:g}]"
    elif field.default:
        text += f" [default: {field.default}]"
    metavar = "NAME=VALUE" if field.kind == "pairs" else _METAVARS.get(field.name)
    return click.Option(
        [name, field.name],
        multiple=is_many,
        required=field.required,
        type=_type(field),
        metavar=metavar,
        help=text.strip(),
    )


def _type(field: FieldInfo) -> Any:
    if field.choices:
        return click.Choice(field.choices)
    if field.is_host_path:
        return click.Path()
    return _TYPES.get(field.kind, str)


def _exit_status(reply: object) -> int:
    """Return the exit status for a reply: that of the command it waited for, 1 for a failure, or 0."""
    if getattr(reply, "timed_out", False):
        return 124
    if hasattr(reply, "state"):  # it describes a job or a sandbox, whose own exit code is not this command's
        return 0
    if exit_code := getattr(reply, "exit_code", 0):
        return int(exit_code)
    has_failed = getattr(reply, "error", None) or not getattr(reply, "ok", True)
    return 1 if has_failed else 0


class _OperationGroup(click.Group):
    """A group with a command for each operation whose name begins with `words`. Each is generated on first use."""

    def __init__(self, *arguments: Any, words: tuple[str, ...] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._operations = {op.words[-1]: op for op in offered("cli") if op.words[:-1] == words}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._operations})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._operations and cmd_name not in self.commands:
            self.add_command(_command_for(self._operations[cmd_name]))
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
for _command in (*sandboxes.COMMANDS, *files.COMMANDS, *maintenance.COMMANDS, *admin.COMMANDS):
    _top.add_command(_command)
for _command in (mcp.mcp, run.run, ssh.ssh, previews.serve_previews, editor.code, kernelspecs.group):
    _top.add_command(_command)


def main() -> None:
    if refusal := unsupported_system():
        sys.exit(f"Error: {refusal}")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # the caller has closed it
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    try:
        _top(prog_name="jupyter sandbox", complete_var=maintenance.COMPLETE_VARIABLE)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit could fail too
        sys.exit(printable(f"Error: {error}"))
