"""The table of all operations, gathered from the modules of the features."""

from dataclasses import asdict
from typing import Any

from . import children, commands, files, images, kernels, lifecycle, network, ports, snapshots, telemetry
from .lifecycle import DESTROY
from .messages import Addressed, HistoricalRequest
from .operation import Operation, field_descriptions, fields

_MODULES = (lifecycle, kernels, commands, files, network, ports, snapshots, images, children, telemetry)
OPERATIONS: dict[str, Operation[Any, Any]] = {
    value.name: value for module in _MODULES for value in vars(module).values() if isinstance(value, Operation)
}
"""Every operation, by its name."""


def offered(face: str) -> list[Operation[Any, Any]]:
    """List the operations that a face offers. MCP offers only those that an MCP client may call."""
    return [op for op in OPERATIONS.values() if face in op.faces and (face != "mcp" or op.agent or op.guest)]


def accepts_ended_sandbox(operation: str, request: object) -> bool:
    """Return True if this request may name a sandbox that has already ended."""
    return isinstance(request, HistoricalRequest) or (operation == DESTROY.name and getattr(request, "wipe", False))


def grammar() -> list[dict[str, Any]]:
    """Describe the operations of `%sandbox` as plain data, which can be sent to a guest."""
    return [_describe_for_magic(operation) for operation in offered("magic")]


def _describe_for_magic(operation: Operation[Any, Any]) -> dict[str, Any]:
    descriptions = field_descriptions(operation.request)
    typed = [field for field in fields(operation.request) if field.kind != "other" and field.name != "sandbox"]
    return {
        "name": operation.name,
        "words": list(operation.words),
        "summary": operation.summary,
        "guest": operation.guest,
        "positional": list(operation.positional),
        "text": operation.text,
        "addressed": issubclass(operation.request, Addressed),
        "streams": "stream" in operation.request.__struct_fields__,
        "fields": [{**asdict(field), "help": descriptions.get(field.name, "")} for field in typed],
    }
