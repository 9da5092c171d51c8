"""The manual's tables list everything that the product has, and nothing else."""

import ast
import fnmatch
import functools
import itertools
import re
import subprocess

import click
import pytest

import sandbox_kernel
from jupyter_ext.rest.replies import status_of
from jupyter_ext.rest.routes import routes
from sandbox_kernel import SandboxError, cli
from sandbox_kernel.api import telemetry
from sandbox_kernel.api.operations import grammar, offered
from sandbox_kernel.magics import syntax
from sandbox_kernel.mcp import toolsets
from sandbox_kernel.policy import regions, schema, secrets, shared_gateway, spawn
from sandbox_kernel.store import metrics
from tests.support.snippets import DOCS, prose


def rows(page, *heading):
    """Return the rows of every table whose heading begins with these cells."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        first, _, *rest = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
        found += rest if tuple(first[: len(heading)]) == heading else []
    assert found, f"{page} has no table of {heading}"
    return found


def names(text):
    """Return the code spans of a text, except those in brackets."""
    return re.findall(r"`([^`]+)`", re.sub(r" \(.*?\)", "", text))


def first_column(page, *heading):
    return {name for row in rows(page, *heading) for name in names(row[0])}


def paragraph(page, beginning):
    (found,) = (text for text in prose(page).split("\n\n") if text.startswith(beginning))
    return found.replace("\n", " ")


def sections(page):
    """Return the text under each third-level heading of a page, by heading."""
    return dict(re.findall(r"^### (.+?)\n(.*?)(?=^#|\Z)", prose(page), re.MULTILINE | re.DOTALL))


def commands(command=cli._top, words=()):
    """Return every command of the command line, by its words."""
    if not isinstance(command, click.Group):
        return {" ".join(words): command}
    context = click.Context(command)
    below = (commands(command.get_command(context, name), (*words, name)) for name in command.list_commands(context))
    return {name: found for each in below for name, found in each.items()}


def options(command):
    return {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}


def covered(written, known):
    """Return the commands that these names cover. A group's name covers all its subcommands."""
    found = {name: {one for one in known if f"{one} ".startswith(f"{name} ")} for name in written}
    assert [name for name in found if not found[name]] == []
    return set().union(*found.values())


def operations():
    """Return the documented operations, each with its emphasis: 2 for bold, 1 for italics, and 0 for none."""
    entries = (entry for row in rows("reference/operations.md", "Area", "Operations") for entry in row[1].split(", "))
    return {entry.strip("*"): entry.count("*") // 2 for entry in entries}


def test_folders():
    tracked = subprocess.check_output(["git", "ls-files"], cwd=DOCS.parent, text=True).splitlines()

    def below(top):
        found = (re.match(rf"{top}([a-z]\w*(/|\.py$))", path) for path in tracked)
        return {match[1] for match in found if match}

    in_gateway = below("sandbox_kernel/gateway/") | {"__main__.py"}
    assert first_column("explanation/architecture.md", "In `gateway/`") == in_gateway
    for heading, top in (("In `sandbox_kernel/`", "sandbox_kernel/"), ("Beside it", "")):
        assert first_column("explanation/architecture.md", heading) == below(top) - {"sandbox_kernel/"}
        for listed, job in rows("explanation/architecture.md", heading):
            inner = {name for folder in names(listed) for name in below(top + folder) if name.endswith("/")}
            if (top or "jupyter_ext/" in listed) and listed != "`gateway/`":
                assert {name for name in names(job) if name.endswith("/")} == inner, listed


def test_the_steps_of_a_start_name_functions_that_exist():
    steps = rows("explanation/architecture.md", "Step")
    assert len(steps) > 5
    for _, where, _ in steps:
        path, function = re.findall("`(.*?)`", where)
        assert f"def {function}(" in (DOCS.parent / "sandbox_kernel" / path).read_text()


def test_operations_and_who_may_call_them():
    expected = {" ".join(op.words): 2 if op.guest else int(op.agent) for op in offered("cli")}
    assert operations() == expected | {"ssh": 0, "code": 0}


def test_magics():
    not_magics = names(paragraph("reference/operations.md", "`shell`"))
    assert operations().keys() - not_magics == {" ".join(op.words) for op in offered("magic")}
    for words in not_magics:
        with pytest.raises(SandboxError, match=f"Run `jupyter sandbox {words}` in a terminal"):
            syntax.find_verb(grammar(), f"{words} KEY")


def test_commands_and_their_options():
    known = commands()
    listed = set(operations())
    for usage, does in rows("how-to/command-line.md", "Command", "Does"):
        own = covered({re.split(r" [A-Z[]", name)[0] for name in names(usage) if name[0].islower()}, known)
        mentioned = {name.split()[0] for name in names(does) if name.startswith("-")}
        assert mentioned <= {option for name in own for option in options(known[name])}, usage
        listed |= own
    assert listed == known.keys()


def test_the_command_line_reference_has_every_command_and_option():
    described = sections("reference/cli.md")
    for name, command in commands().items():
        shown = (
            parameter for parameter in command.params if isinstance(parameter, click.Option) and not parameter.hidden
        )
        assert [option for each in shown for option in each.opts if option not in described[name]] == [], name


def test_the_python_reference_has_every_method_and_type():
    described = {title.rpartition(".")[2] for title in sections("reference/sdk.md")}
    methods = {name for name in dir(sandbox_kernel.Sandbox) if not name.startswith("_")}
    types = set(sandbox_kernel.__all__) - {"Sandbox", "AsyncSandbox", "SandboxError", "__version__"}
    assert described == methods | types


def test_commands_without_json():
    known = commands()
    said = names(paragraph("how-to/command-line.md", "`--json`").partition("except")[2])
    assert covered(said, known) == {name for name, command in known.items() if "--json" not in options(command)}


def test_mcps_options():
    assert set(re.findall(r"--[a-z][a-z-]+", (DOCS / "how-to/mcp.md").read_text())) == options(commands()["mcp"])


def test_mcps_tools():
    always = toolsets.tools_for(has_roots=True)
    listed = {
        (names(toolset)[0], name, column == 0)
        for toolset, *columns in rows("reference/mcp.md", "Toolset")
        for column, cell in enumerate(columns)
        for name in names(cell)
    }
    every = toolsets.tools_for(["all"])
    assert listed == {(toolsets.toolset_of(op), name, name in always) for name, op in every.items()}
    assert sections("reference/mcp.md").keys() == every.keys()


def test_routes():
    methods = "GET", "POST", "PUT", "DELETE"
    listed = {
        (method, path.replace("…", "sandboxes/{id}"))
        for _, *cells in rows("reference/rest.md", "Area", *methods)
        for method, cell in zip(methods, cells, strict=True)
        for path in names(cell)
    }
    assert listed == {(route.method, route.path) for route in routes()}


@functools.cache
def source():
    files = itertools.chain(*(DOCS.parent.glob(f"{name}/**/*.py") for name in ("sandbox_kernel", "jupyter_ext")))
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def test_error_reasons():
    """Some reasons reach SandboxError through a variable, so a listed reason need only appear in the source."""
    listed = first_column("reference/errors.md", "Reason")
    raised = set()
    for node in source():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "SandboxError" and node.args:
            raised.add(node.args[0].value if isinstance(node.args[0], ast.Constant) else None)
    assert raised - listed == {None}
    assert listed - {node.value for node in source() if isinstance(node, ast.Constant)} == set()
    assert first_column("reference/file-operations.md", "Reason") <= listed


def test_statuses_of_errors():
    reasons = {reason: status_of(SandboxError(reason, "")) for reason in first_column("reference/errors.md", "Reason")}
    for status, cell in rows("reference/rest.md", "Status"):
        patterns = (name.replace("…", "*") for name in names(cell) if name[0].islower())
        listed = {reason for pattern in patterns for reason in fnmatch.filter(reasons, pattern) or [pattern]}
        having = {reason for reason in reasons if reasons[reason] == int(status)}
        assert listed <= having if status in ("409", "503") else listed == having, status


def test_settings():
    expected = {
        "profiles.NAME": schema.PROFILE,
        "profiles.NAME.secrets.NAME": secrets.KEYS,
        "profiles.NAME.spawn": spawn.KEYS,
        "regions.NAME": regions.REGION_KEYS,
        **schema.SECTIONS,
        **shared_gateway.REFERENCE,
    }
    _, *parts = re.split(r"These keys go under `\[(.+?)\]`", prose("reference/settings.md"))
    listed = {
        table: re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)
        for table, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert listed == {table: list(keys) for table, keys in expected.items()}


def test_event_kinds():
    assert first_column("reference/events.md", "Kind") == set(telemetry.KINDS)


def test_metrics():
    expected = {*(f"{name}_total" for name in metrics.COUNTERS), *metrics.GAUGES}
    assert first_column("reference/monitoring.md", "Metric") == expected
