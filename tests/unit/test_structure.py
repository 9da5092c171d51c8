"""Rules about the package as a whole."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import sandbox_kernel
from sandbox_kernel.api.operations import OPERATIONS
from sandbox_kernel.gateway.routes import HANDLERS

ROOT = Path(sandbox_kernel.__file__).parent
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


def test_every_operation_has_a_handler_and_no_handler_is_spare():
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
