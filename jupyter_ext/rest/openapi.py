"""The routes as an OpenAPI 3.1 document."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect as types

from sandbox_kernel import __version__
from sandbox_kernel.api import messages as m
from sandbox_kernel.api.lifecycle import Sandboxes
from sandbox_kernel.api.operation import GROUPS, field_descriptions

from . import replies
from .routes import PREFIX, Route, routes

Schema = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_ABOUT = (
    "Sandboxes for code that you do not trust. Ask for `application/jsonl` or `text/event-stream` to get a call's "
    "output as it comes. Hanging up cancels a call."
)
_ERRORS = {
    400: "An argument is wrong.",
    403: "No login, no XSRF token or no permission; or a path that is outside the server's root, or not to be touched.",
    404: "There is no such sandbox, or no such thing in it.",
    409: "How things stand does not allow it.",
    413: "Past a limit of size.",
    415: "The body is compressed.",
    500: "A fault of ours.",
    503: "The sandbox cannot be started or reached.",
}
_IN_PATH = {
    "id": "A sandbox's name, its id, or its kernel's id.",
    "path": "From the workspace. Its slashes need not be encoded.",
}
_TEXT = {"type": "string"}
_OURS = {
    "Error": {
        "type": "object",
        "properties": {
            "reason": {**_TEXT, "description": "A stable name for programs to test."},
            "message": {**_TEXT, "description": "The cause."},
            "hint": {**_TEXT, "description": "The fix."},
        },
        "required": ["reason", "message", "hint"],
    },
}
_LIVE = {
    "type": "string",
    "description": "JSON objects with `stdout`, `stderr`, `progress`, `done` and `total`, `item` or nothing. "
    "The last has `result` or `error`.",
}


@functools.cache
def describe(base_url: str) -> Schema:
    structs = _structs()
    paths: dict[str, Schema] = {}
    for route in routes():
        paths.setdefault(f"/{route.path}", {})[route.method.lower()] = _operation(route, structs)
    known = dict(structs.values())
    error = {replies.JSON: {"schema": {"$ref": f"{_SCHEMAS}Error"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "sandbox-kernel", "version": __version__, "description": _ABOUT},
        "servers": [{"url": base_url + PREFIX}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": {name: known[name] for name in sorted(_referred(paths, known))} | _OURS,
            "responses": {str(status): {"description": text, "content": error} for status, text in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "Jupyter's token."}},
        },
    }


def _operation(route: Route, structs: dict[type, tuple[str, Schema]]) -> Schema:
    operation, request = route.operation, structs[route.operation.request][1]
    known, required = request.get("properties", {}), [name for name, field in route.free.items() if field.required]
    is_by_folder = "id" not in route.in_path and issubclass(operation.request, m.HistoricalRequest)
    parameters = [
        _parameter(name, "path", known[field] | {"minLength": 1}, True, _IN_PATH.get(name))
        for name, field in route.in_path.items()
    ]
    described: Schema = {
        "operationId": operation.name.replace("-", "_") + "_by_folder" * is_by_folder,
        "summary": operation.summary,
        "description": f"Needs the permission `{route.action}` on the resource `sandbox`.",
        "tags": [operation.words[0] if operation.words[0] in GROUPS else "sandboxes"],
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": "Done.", "content": _content(route, structs[operation.reply][0])},
            **{str(status): {"$ref": f"#/components/responses/{status}"} for status in _ERRORS},
        },
    }
    if route.takes_json:
        properties = {name: known[name] for name in route.free}
        body = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        described["requestBody"] = {"required": bool(required), "content": {replies.JSON: {"schema": body}}}
    else:
        parameters += [_parameter(name, "query", known[name], name in required) for name in route.free]
    if route.is_upload:
        described["requestBody"] = {"content": {replies.BYTES: {}}}
    return described


def _parameter(name: str, place: str, schema: Schema, required: bool, text: str | None = None) -> Schema:
    """A URL cannot spell null."""
    schema = {key: value for key, value in schema.items() if value is not None}
    if forms := [form for form in schema.pop("anyOf", ()) if form != {"type": "null"}]:
        schema |= {"anyOf": forms} if forms[1:] else forms[0]
    text = text or schema.get("description")
    schema.pop("description", None)
    return {
        "name": name,
        "in": place,
        "required": required,
        "schema": schema,
        **({"description": text} if text else {}),
    }


def _content(route: Route, reply: str) -> Schema:
    if route.is_download:
        return {replies.BYTES: {}}
    schema: Schema = {"$ref": _SCHEMAS + reply}
    if route.operation.reply is Sandboxes:
        schema = {"type": "array", "items": {"$ref": f"{_SCHEMAS}Status"}}
    live = {} if route.is_upload else {replies.LINES: {"schema": _LIVE}, replies.EVENTS: {"schema": _LIVE}}
    return {replies.JSON: {"schema": schema}, **live}


def _structs() -> dict[type, tuple[str, Schema]]:
    """The name and the schema of each request and reply, and of all that is in them."""
    tops = [struct for route in routes() for struct in (route.operation.request, route.operation.reply)]
    classes: dict[type[msgspec.Struct], None] = {}
    pending = list(types.multi_type_info(tops))
    while pending:
        found = pending.pop()
        if isinstance(found, types.StructType):
            if found.cls not in classes:
                classes[found.cls] = None
                pending += [field.type for field in found.fields]
        else:
            inner = (getattr(found, name, None) for name in ("type", "item_type", "value_type"))
            pending += [*filter(None, inner), *getattr(found, "types", ()), *getattr(found, "item_types", ())]
    references, schemas = msgspec.json.schema_components(list(classes), ref_template=_SCHEMAS + "{name}")
    names = [reference["$ref"].removeprefix(_SCHEMAS) for reference in references]
    for struct, name in zip(classes, names, strict=True):
        for field, text in field_descriptions(struct).items():
            schemas[name]["properties"][field]["description"] = text
    for schema in _objects(schemas):
        if isinstance(pattern := schema.get("pattern"), str):  # JSON Schema's patterns are JavaScript's
            schema["pattern"] = pattern.replace(r"\A", "^").replace(r"\Z", "$")
    return {struct: (name, schemas[name]) for struct, name in zip(classes, names, strict=True)}


def _referred(start: object, known: dict[str, Schema]) -> set[str]:
    """Requests are spelled out in place, so what only their private fields use is left out."""
    found, pending = set(), [start]
    while pending:
        for schema in _objects(pending.pop()):
            name = str(schema.get("$ref")).removeprefix(_SCHEMAS)
            if name in known and name not in found:
                found.add(name)
                pending.append(known[name])
    return found


def _objects(value: object) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(inner)
