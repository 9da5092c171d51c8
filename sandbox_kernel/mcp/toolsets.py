"""Which operations are tools. A toolset is an area of the table, so a new operation needs no entry here."""

from collections.abc import Iterable
from typing import Any

from ..api.operation import Operation
from ..api.operations import offered
from ..errors import SandboxError, suggest
from ..text import quoted

DEFAULT = (
    *("exec", "run-code", "bg", "logs", "kill", "ls", "read", "write", "install"),
    *("git-clone", "git-commit", "git-push", "create", "list", "destroy", "info"),
)
WITH_A_ROOT = ("upload", "download")


def tool_name(operation: Operation[Any, Any]) -> str:
    return f"sandbox_{operation.name.replace('-', '_')}"


def toolset_of(operation: Operation[Any, Any]) -> str:
    """The module that declares its request or its reply. The common one is the lifecycle's."""
    modules = (struct.__module__.rpartition(".")[2] for struct in (operation.request, operation.reply))
    return next((module for module in modules if module != "messages"), "lifecycle")


def toolset_names() -> list[str]:
    return [*sorted(set(map(toolset_of, offered("mcp")))), "all"]


def tools_for(toolsets: Iterable[str] = (), has_roots: bool = False) -> dict[str, Operation[Any, Any]]:
    """The default tools and those of these toolsets, by their names."""
    wanted = set(toolsets)
    for name in sorted(wanted - set(toolset_names())):
        raise SandboxError("bad_request", f"There is no toolset {quoted(name)}.", suggest(name, toolset_names()))
    first = (*DEFAULT, *(WITH_A_ROOT if has_roots else ()))
    chosen = [op for op in offered("mcp") if op.name in first or wanted & {"all", toolset_of(op)}]
    chosen.sort(key=lambda op: first.index(op.name) if op.name in first else len(first))
    return {tool_name(op): op for op in chosen}
