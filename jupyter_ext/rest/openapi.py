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
_DESCRIPTION = (
    "Sandboxes for code that you do not trust. Ask for `application/jsonl` or `text/event-stream` to get a call's "
    "output as it comes. Disconnecting cancels a call."
)
_ERRORS = {
    400: "An argument is wrong.",
    403: "The login, the XSRF token or a permission is missing, or a path is protected or outside the server's root.",
    404: "There is no such sandbox, or no such thing in it.",
    409: "The current state does not allow the call.",
    413: "A size limit was exceeded.",
    415: "The body is compressed.",
    500: "An internal error.",
    503: "The sandbox cannot be started or reached.",
}
_PATH_PARAMETERS = {
    "id": "A sandbox's name, its id, or its kernel's id.",
    "path": "Relative to the workspace. Its slashes need not be encoded.",
}
_TEXT = {"type": "string"}
_ERROR_SCHEMAS = {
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
_STREAM = {
    "type": "string",
    "description": "JSON objects with `stdout`, `stderr`, `progress`, `done` and `total`, `item` or nothing. "
    "The last has `result` or `error`.",
}


@functools.cache
def describe(base_url: str) -> Schema:
    """Return the OpenAPI document for a server with this base URL."""
    structs = _structs()
    paths: dict[str, Schema] = {}
    for route in routes():
        paths.setdefault(f"/{route.path}", {})[route.method.lower()] = _operation(route, structs)
    known = dict(structs.values())
    error = {replies.JSON: {"schema": {"$ref": f"{_SCHEMAS}Error"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "sandbox-kernel", "version": __version__, "description": _DESCRIPTION},
        "servers": [{"url": base_url + PREFIX}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": {name: known[name] for name in sorted(_referenced_names(paths, known))} | _ERROR_SCHEMAS,
            "responses": {str(status): {"description": text, "content": error} for status, text in _ERRORS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "Jupyter's token."}},
        },
    }


def _operation(route: Route, structs: dict[type, tuple[str, Schema]]) -> Schema:
    operation = route.operation
    request = structs[route.operation.request][1]
    known = request.get("properties", {})
    required = [name for name, field in route.argument_fields.items() if field.required]
    is_by_folder = "id" not in route.in_path and issubclass(operation.request, m.HistoricalRequest)
    parameters = [
        _parameter(name, "path", known[field] | {"minLength": 1}, True, _PATH_PARAMETERS.get(name))
        for name, field in route.in_path.items()
    ]
    described: Schema = {
        "operationId": operation.name.replace("-", "_") + ("_by_folder" if is_by_folder else ""),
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
        properties = {name: known[name] for name in route.argument_fields}
        body = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        described["requestBody"] = {"required": bool(required), "content": {replies.JSON: {"schema": body}}}
    else:
        parameters += [_parameter(name, "query", known[name], name in required) for name in route.argument_fields]
    if route.is_upload:
        described["requestBody"] = {"content": {replies.BYTES: {}}}
    return described


def _parameter(name: str, place: str, schema: Schema, required: bool, text: str | None = None) -> Schema:
    """Describe a path or query parameter. Null is removed from its schema, because a URL cannot express it."""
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
    streamed = {} if route.is_upload else {replies.LINES: {"schema": _STREAM}, replies.EVENTS: {"schema": _STREAM}}
    return {replies.JSON: {"schema": schema}, **streamed}


def _structs() -> dict[type, tuple[str, Schema]]:
    """Return the name and schema of each request and reply type, and of every type inside them."""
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


def _referenced_names(start: object, known: dict[str, Schema]) -> set[str]:
    """Return the names of the schemas that `start` refers to, directly or not.

    Requests are described inline, so types that only their private fields use are left out.
    """
    found = set()
    pending = [start]
    while pending:
        for schema in _objects(pending.pop()):
            name = str(schema.get("$ref")).removeprefix(_SCHEMAS)
            if name in known and name not in found:
                found.add(name)
                pending.append(known[name])
    return found


def _objects(value: object) -> Iterator[Schema]:
    """Yield every dict in a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _objects(inner)
