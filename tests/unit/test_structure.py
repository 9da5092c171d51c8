"""Rules about the package as a whole."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import grimp
import pytest

import sandbox_kernel
from sandbox_kernel import engines
from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.gateway.routes import HANDLERS

ROOT = Path(sandbox_kernel.__file__).parent
GATEWAY = "sandbox_kernel.gateway."
HANDLER_MODULES = r"\w+\.(\w+_)?ops"
SHARED = ("errors", "text", "wire/__init__", "wire/mux", "wire/filenames", "wire/records")
DELIVERED = sorted(
    [
        *(path for name in ("guest", "magics", "views") for path in (ROOT / name).rglob("*.py")),
        *(ROOT / f"{name}.py" for name in SHARED),
    ]
)


def imports(node, in_function=False):
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node, in_function
    for child in ast.iter_child_nodes(node):
        yield from imports(child, in_function or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))


def is_delivered(node, package):
    """Whether a relative import stays within the files that a guest gets."""
    module = ROOT.parent.joinpath(*resolve_name("." * node.level + (node.module or ""), package).split("."))
    needed = [module / alias.name for alias in node.names] if module.is_dir() else [module]
    return all(path.with_suffix(".py") in DELIVERED or path.parent / "__init__.py" in DELIVERED for path in needed)


@pytest.fixture(scope="module")
def import_graph():
    """Every import, including those inside functions and those that only the type checker sees."""
    return grimp.build_graph("sandbox_kernel", "jupyter_ext", cache_dir=None)


def importers_of(graph, pattern):
    """Return the modules that import a gateway module whose name matches, without the gateway's prefix."""
    targets = [name for name in graph.modules if re.fullmatch(re.escape(GATEWAY) + pattern, name)]
    found = {name for target in targets for name in graph.find_modules_that_directly_import(target)}
    return {name.removeprefix(GATEWAY) for name in found}


def is_engine_class(value):
    return isinstance(value, type) and issubclass(value, engines.Engine) and value is not engines.Engine


def without_handlers(modules):
    return {name for name in modules if not re.fullmatch(HANDLER_MODULES, name)}


def test_no_import_goes_in_a_circle(import_graph):
    imported = {name: import_graph.find_modules_directly_imported_by(name) - {name} for name in import_graph.modules}
    order = list(graphlib.TopologicalSorter(imported).static_order())  # a CycleError names the circle
    assert order.index(f"{GATEWAY}sandbox.owner") < order.index(f"{GATEWAY}daemon")


@pytest.mark.parametrize(
    ("imported", "importers"),
    [
        (HANDLER_MODULES, {"routes"}),
        ("call", {"server"}),
        ("gateway", {"call", "daemon", "server"}),
        ("assemble", {"gateway"}),
    ],
)
def test_within_a_feature_only_the_handlers_know_the_whole_gateway(import_graph, imported, importers):
    assert without_handlers(importers_of(import_graph, imported)) == importers


def test_the_import_contracts_name_every_engine():
    contracts = tomllib.loads((ROOT.parent / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    by_type = {contract["type"]: contract for contract in contracts}
    modules = (engine.__module__.split(".") for engine in vars(engines).values() if is_engine_class(engine))
    packages = {".".join(module[:3]) for module in modules}
    assert packages == set(by_type["independence"]["modules"])
    assert packages <= set(by_type["protected"]["protected_modules"])


def test_only_the_sandbox_talks_to_its_owner_task():
    users = {path.name for path in (ROOT / "gateway").rglob("*.py") if re.search(r"\bBoxOwner\b", path.read_text())}
    assert users == {"owner.py", "sandbox.py"}


def test_notices_have_one_way_to_the_relay():
    users = {path.name for path in (ROOT / "gateway").rglob("*.py") if "relay.notify" in path.read_text()}
    assert users == {"notices.py"}


def test_every_operation_has_a_handler_and_no_handler_is_left_over():
    assert HANDLERS.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("path", DELIVERED, ids=lambda path: str(path.relative_to(ROOT)))
def test_guest_code_imports_only_the_standard_library_and_itself(path):
    package, foreign = ".".join(path.parent.relative_to(ROOT.parent).parts), []
    for node, in_function in imports(ast.parse(path.read_bytes(), feature_version=(3, 9))):
        if getattr(node, "level", 0):
            fine = is_delivered(node, package)
        else:
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            available = sys.stdlib_module_names | ({"IPython", "packaging"} if in_function else set())  # ipykernel's
            fine = all(name.partition(".")[0] in available for name in names)
        if not fine:
            foreign.append(ast.unparse(node))
    assert foreign == []
