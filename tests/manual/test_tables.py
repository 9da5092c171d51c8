"""The tables of reference name all that the product has, and nothing else."""

import ast
import fnmatch
import functools
import itertools
import re
import subprocess

import click
import pytest

from jupyter_ext.rest.errors import status_of
from jupyter_ext.rest.routes import routes
from sandbox_kernel import SandboxError, cli
from sandbox_kernel.api import telemetry as insight
from sandbox_kernel.api.operations import grammar, offered
from sandbox_kernel.magics import syntax
from sandbox_kernel.mcp import toolsets
from sandbox_kernel.policy import regions, schema, secrets, spawn
from sandbox_kernel.store import metrics
from tests.support.snippets import DOCS, prose


def rows(page, *heading):
    """Of every table whose heading begins with these cells."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        first, _, *rest = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
        found += rest if tuple(first[: len(heading)]) == heading else []
    assert found, f"{page} has no table of {heading}"
    return found


def names(text):
    """What is set as code, outside brackets."""
    return re.findall(r"`([^`]+)`", re.sub(r" \(.*?\)", "", text))


def first_column(page, *heading):
    return {name for row in rows(page, *heading) for name in names(row[0])}


def paragraph(page, beginning):
    (found,) = (text for text in prose(page).split("\n\n") if text.startswith(beginning))
    return found.replace("\n", " ")


def commands(command=cli._top, words=()):
    """Every one, by its words."""
    if not isinstance(command, click.Group):
        return {" ".join(words): command}
    context = click.Context(command)
    below = (commands(command.get_command(context, name), (*words, name)) for name in command.list_commands(context))
    return {name: found for each in below for name, found in each.items()}


def options(command):
    return {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}


def covered(written, known):
    """The commands that these stand for, as a group does for all of its own."""
    found = {name: {one for one in known if f"{one} ".startswith(f"{name} ")} for name in written}
    assert [name for name in found if not found[name]] == []
    return set().union(*found.values())


def operations():
    """With the stars around each."""
    entries = (entry for row in rows("how-to/sandboxes.md", "Area", "Operations") for entry in row[1].split(", "))
    return {entry.strip("*"): entry.count("*") // 2 for entry in entries}


def test_folders():
    tracked = subprocess.check_output(["git", "ls-files"], cwd=DOCS.parent, text=True).splitlines()

    def below(top):
        found = (re.match(rf"{top}([a-z]\w*(/|\.py$))", path) for path in tracked)
        return {match[1] for match in found if match}

    for heading, top in (("In `sandbox_kernel/`", "sandbox_kernel/"), ("Beside it", "")):
        assert first_column("explanation/architecture.md", heading) == below(top) - {"sandbox_kernel/"}
        for listed, job in rows("explanation/architecture.md", heading):
            inner = {name for folder in names(listed) for name in below(top + folder) if name.endswith("/")}
            if top or "jupyter_ext/" in listed:
                assert {name for name in names(job) if name.endswith("/")} == inner, listed


def test_operations_and_who_may_call_them():
    expected = {" ".join(op.words): 2 if op.guest else int(op.agent) for op in offered("cli")}
    assert operations() == expected | {"ssh": 0, "code": 0}


def test_magics():
    not_magics = names(paragraph("how-to/sandboxes.md", "`shell`"))
    assert operations().keys() - not_magics == {" ".join(op.words) for op in offered("magic")}
    for words in not_magics:
        with pytest.raises(SandboxError, match=f"Run `jupyter sandbox {words}` in a terminal"):
            syntax.find_verb(grammar(), f"{words} KEY")


def test_commands_and_their_options():
    known, listed = commands(), set(operations())
    for usage, does in rows("how-to/command-line.md", "Command", "Does"):
        own = covered({re.split(r" [A-Z[]", name)[0] for name in names(usage) if name[0].islower()}, known)
        mentioned = {name.split()[0] for name in names(does) if name.startswith("-")}
        assert mentioned <= {option for name in own for option in options(known[name])}, usage
        listed |= own
    assert listed == known.keys()


def test_commands_without_json():
    known, said = commands(), names(paragraph("how-to/command-line.md", "`--json`").partition("All but")[2])
    assert covered(said, known) == {name for name, command in known.items() if "--json" not in options(command)}


def test_mcps_options():
    assert set(re.findall(r"--[a-z][a-z-]+", (DOCS / "how-to/mcp.md").read_text())) == options(commands()["mcp"])


def test_mcps_tools():
    always = toolsets.tools_for(has_roots=True)
    listed = {
        (names(toolset)[0], f"sandbox_{name}", column == 0)
        for toolset, *columns in rows("how-to/mcp.md", "Toolset")
        for column, cell in enumerate(columns)
        for name in names(cell)
    }
    every = toolsets.tools_for(["all"])
    assert listed == {(toolsets.toolset_of(op), name, name in always) for name, op in every.items()}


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
    """Some reach SandboxError through a variable, so of a listed one it asks only that the source spell it."""
    listed, raised = first_column("reference/errors.md", "Reason"), set()
    for node in source():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "SandboxError" and node.args:
            raised.add(node.args[0].value if isinstance(node.args[0], ast.Constant) else None)
    assert raised - listed == {None}
    assert listed - {node.value for node in source() if isinstance(node, ast.Constant)} == set()
    assert first_column("how-to/transfers.md", "Reason") <= listed


def test_statuses_of_errors():
    reasons = {reason: status_of(SandboxError(reason, "")) for reason in first_column("reference/errors.md", "Reason")}
    for status, cell in rows("reference/rest.md", "Status"):
        patterns = (name.replace("…", "*") for name in names(cell) if name[0].islower())
        listed = {reason for pattern in patterns for reason in fnmatch.filter(reasons, pattern) or [pattern]}
        having = {reason for reason in reasons if reasons[reason] == int(status)}
        assert listed <= having if status in ("409", "503") else listed == having, status


def test_settings():
    sections = schema.SECTIONS | {"regions": {"NAME": None}}
    expected = {*schema.PROFILE, *(f"{section}.{key}" for section, keys in sections.items() for key in keys)}
    listed = set()
    for cell, *_, meaning in rows("how-to/settings.md", "Key"):
        section = (keys := names(cell))[0].partition(".")[0]
        if keys == ["quota"]:
            keys = [f".{key}" for key in names(meaning)]
        elif keys == ["kubernetes"]:
            keys = [f".{key}" for key in first_column("admin/kubernetes.md", "Key")]
        listed |= {section + key if key.startswith(".") else key for key in keys}
    assert listed == expected


@pytest.mark.parametrize(
    ("page", "heading", "expected"),
    [
        ("how-to/children.md", "Key", set(spawn.KEYS)),
        ("how-to/secrets.md", "Key", {*secrets.SCOPE_KEYS, *secrets._SOURCES}),
        (
            "how-to/regions.md",
            "Key",
            regions.REGION_KEYS.keys() | {"node_selector", "[kubernetes]"},
        ),
        ("how-to/monitoring.md", "Kind", set(insight.KINDS)),
        ("how-to/monitoring.md", "Metric", {*(f"{name}_total" for name in metrics.COUNTERS), *metrics.GAUGES}),
    ],
    ids=["spawn", "secrets", "regions", "events", "metrics"],
)
def test_smaller_tables(page, heading, expected):
    assert first_column(page, heading) == expected
