"""Generating a command from an operation's declaration."""

import sys
from typing import Any

import click

from ..api.messages import Addressed, HistoricalRequest
from ..api.operation import FieldInfo, Operation, field_descriptions, fields
from ..magics.syntax import option
from ..text import printable
from .terminal import PassThroughCommand, call, complete_sandbox, pairs, read_input, sandbox_or_folder, show

_TYPES = {"integer": int, "number": float}
_METAVARS = {"allow_net": "RULE", "capacity": "SIZE", "lifetime": "TIME", "memory": "SIZE", "timeout": "TIME"}


def command_for(operation: Operation[Any, Any]) -> click.Command:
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

    def run(as_json: bool, **given: Any) -> None:
        values = {name: _value(field_by_name[name], value) for name, value in given.items() if value not in (None, ())}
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
    return command_class(operation.words[-1], params=parameters, callback=run, help=text)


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


def _value(field: FieldInfo, value: Any) -> Any:
    return pairs(value) if field.kind == "pairs" else value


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
