"""What `sandbox_kernel` exports, and how `jupyter sandbox --help` lists the commands."""

import inspect
import re
import subprocess
import sys
import typing

import click
import msgspec
from click.testing import CliRunner

import sandbox_kernel
from sandbox_kernel import AsyncSandbox, Sandbox, cli
from sandbox_kernel.api.operation import GROUPS


def public_methods(cls):
    return {name: method for name, method in inspect.getmembers(cls, callable) if not name.startswith("_")}


def test_every_reply_type_is_exported():
    replies = set()
    pending = [typing.get_type_hints(method)["return"] for method in public_methods(AsyncSandbox).values()]
    while pending:
        hint = pending.pop()
        pending += typing.get_args(hint)
        if isinstance(hint, type) and issubclass(hint, msgspec.Struct) and hint not in replies:
            replies.add(hint)
            pending += typing.get_type_hints(hint).values()
    names = set(sandbox_kernel.__all__) - {"AsyncSandbox", "Sandbox", "SandboxError", "__version__"}
    assert {name: getattr(sandbox_kernel, name) for name in names} == {reply.__name__: reply for reply in replies}
    assert names <= set(dir(sandbox_kernel))


def test_importing_the_package_loads_no_more_of_it():
    code = "import sys, sandbox_kernel; print(*sorted(name for name in sys.modules if 'sandbox_kernel.' in name))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.startswith("sandbox")] == [
        "sandbox_kernel.errors",
        "sandbox_kernel.version",
    ]


def test_both_classes_document_every_method_alike():
    blocking = {name: method.__doc__ for name, method in public_methods(Sandbox).items()}
    assert blocking == {name: method.__doc__ for name, method in public_methods(AsyncSandbox).items()}
    assert all(blocking.values())


def test_every_command_is_in_exactly_one_section_of_the_help():
    text = CliRunner().invoke(cli._top, ["--help"]).output
    sections = text[text.index("Everyday commands:") :]
    listed = re.findall(r"^  (\S+)", sections, re.MULTILINE)
    assert sorted(listed) == cli._top.list_commands(click.Context(cli._top)), "Update cli.COMMANDS_BY_TASK."
    assert listed == [name for names in cli.COMMANDS_BY_TASK.values() for name in names]
    assert re.findall(r"^(\S.*):$", sections, re.MULTILINE) == list(cli.COMMANDS_BY_TASK)


def test_the_examples_in_the_help_are_valid_command_lines():
    helps = [CliRunner().invoke(cli._top, [*words, "--help"]).output for words in ([], *([name] for name in GROUPS))]
    for text in helps:
        examples = re.findall(r"^    jupyter sandbox (.+)$", text, re.MULTILINE)
        assert examples, text
        for example in examples:
            command = cli._top
            words = example.split()
            while isinstance(command, click.Group):
                command = command.get_command(click.Context(command), words.pop(0))
            command.make_context(command.name, words)  # raises UsageError for a wrong argument
