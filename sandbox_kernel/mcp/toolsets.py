"""The names of the MCP tools, and the toolsets that `--toolset` chooses from."""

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
TOOLSETS = {
    "commands": "exec run-code terminate history bg ps logs kill env-set env-unset env-list",
    "family": "spawn children",
    "files": "ls read write mkdir mv rm upload download sync-start sync-stop sync-list",
    "insight": "stats health events usage info",
    "lifecycle": "create list status extend reset destroy diff",
    "network": "net-status net-log net-request net-revoke net-lock secrets-list",
    "ports": "ports preview unpreview",
    "setup": "install git-clone git-checkout git-pull git-commit git-push",
    "state": "snapshot-save snapshot-restore snapshot-list snapshot-delete undo clone",
}
"""The operations in each toolset. Users type the toolsets' names, so those must not change."""


def tool_name(operation: Operation[Any, Any]) -> str:
    return f"sandbox_{operation.name.replace('-', '_')}"


def toolset_of(operation: Operation[Any, Any]) -> str:
    """Return the name of the operation's toolset. An operation that TOOLSETS does not list is in `lifecycle`."""
    return next((name for name, members in TOOLSETS.items() if operation.name in members.split()), "lifecycle")


def toolset_names() -> list[str]:
    return [*TOOLSETS, "all"]


def tools_for(toolsets: Iterable[str] = (), has_roots: bool = False) -> dict[str, Operation[Any, Any]]:
    """Return the default tools and those of the given toolsets, by tool name."""
    requested = set(toolsets)
    if unknown := requested - set(toolset_names()):
        name = min(unknown)
        raise SandboxError("bad_request", f"There is no toolset {quoted(name)}.", suggest(name, toolset_names()))
    defaults = (*DEFAULT, *(WITH_A_ROOT if has_roots else ()))
    chosen = [op for op in offered("mcp") if op.name in defaults or requested & {"all", toolset_of(op)}]
    chosen.sort(key=lambda op: defaults.index(op.name) if op.name in defaults else len(defaults))
    return {tool_name(op): op for op in chosen}
