"""An operation as a tool's declaration."""

from typing import Any

import msgspec
from mcp_types import Tool, ToolAnnotations

from ..api import messages as m
from ..api.lifecycle import NOT_FOR_AGENTS, UNTIL_DISCONNECT, CreateSandbox, Status
from ..api.operation import Operation, field_descriptions, fields
from . import descriptions
from .toolsets import tool_name

_ONLY_ADD = frozenset(
    {"create", "extend", "mkdir", "git-clone", "git-commit", "net-request", "snapshot-save", "clone", "spawn"}
)
_RUN_THINGS = frozenset({"exec", "run-code", "bg", "install", "git-clone", "git-pull", "git-push"})
# Patterns are Python's, which a client may not be able to read. The gateway checks all of these anyway.
_NOISE = frozenset({"pattern", "title", "maxLength", "description", "additionalProperties"})


def declare(operation: Operation[Any, Any]) -> Tool:
    return Tool(
        name=tool_name(operation),
        title=operation.summary.partition(". ")[0].removesuffix("."),
        description=descriptions.TOOLS.get(operation.name, operation.summary),
        input_schema=_schema(operation),
        annotations=ToolAnnotations(
            read_only_hint=operation.reads,
            destructive_hint=not (operation.reads or operation.name in _ONLY_ADD),
            idempotent_hint=operation.reads,
            open_world_hint=operation.name in _RUN_THINGS,
        ),
    )


def _schema(operation: Operation[Any, Any]) -> dict[str, Any]:
    request = operation.request
    (top,), definitions = msgspec.json.schema_components([request], ref_template="{name}")
    whole, texts = definitions[top["$ref"]], field_descriptions(request)
    others = "image", "folder" if issubclass(request, m.HistoricalRequest) else "profile"
    hidden = NOT_FOR_AGENTS if request is CreateSandbox else () if operation.name == "spawn" else others
    properties = {}
    for field in fields(request):
        if field.name not in hidden:
            schema = _plain(whole["properties"][field.name], definitions)
            text = descriptions.FIELDS.get(field.name, texts.get(field.name, ""))
            text += f" {descriptions.HOST_PATH}" * field.is_host_path
            properties[field.name] = schema | ({"description": text.strip()} if text else {})
    if "lifetime" in properties and operation.reply is Status:
        properties["lifetime"]["default"] = UNTIL_DISCONNECT
    required = [name for name in whole.get("required", ()) if name in properties]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _plain(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """With no references and no nulls, and with a type beside each enum: not every model's API takes more."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"]]
    plain = {key: value for key, value in schema.items() if key not in _NOISE and value not in (None, "", [], {})}
    for key in ("items", "additionalProperties", "propertyNames"):
        if isinstance(schema.get(key), dict):
            plain[key] = _plain(schema[key], definitions)
    if "properties" in schema:
        plain["properties"] = {name: _plain(part, definitions) for name, part in schema["properties"].items()}
    if all(isinstance(choice, str) for choice in schema.get("enum", [None])):
        plain["type"] = "string"
    if forms := [_plain(form, definitions) for form in plain.pop("anyOf", ()) if form != {"type": "null"}]:
        plain |= {"anyOf": forms} if forms[1:] else forms[0]
    return plain
