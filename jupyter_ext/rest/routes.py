"""The method and path of each operation. One that `_FIXED` does not list is under its words: `git/clone`."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from sandbox_kernel.api import messages as m
from sandbox_kernel.api.operation import FieldInfo, Operation, fields
from sandbox_kernel.api.operations import offered

PREFIX = "api/sandbox"
DESCRIPTION = "openapi.json"

_SANDBOX = "sandboxes/{id}"
_FILE = f"{_SANDBOX}/files/{{path}}"
_FIXED = {
    "list": ("GET", "sandboxes"),
    "create": ("POST", "sandboxes"),
    "status": ("GET", _SANDBOX),
    "destroy": ("DELETE", _SANDBOX),
    "read-bytes": ("GET", _FILE),
    "write-bytes": ("PUT", _FILE),
    "rm": ("DELETE", _FILE),
    "net-status": ("GET", f"{_SANDBOX}/net"),
    "preview": ("POST", f"{_SANDBOX}/previews"),
    "unpreview": ("DELETE", f"{_SANDBOX}/previews/{{port}}"),
    "expose": ("POST", f"{_SANDBOX}/exposed"),
    "unexpose": ("DELETE", f"{_SANDBOX}/exposed/{{port}}"),
    "secrets-list": ("GET", f"{_SANDBOX}/secrets"),
    "secrets-set": ("PUT", f"{_SANDBOX}/secrets/{{name}}"),
    "secrets-unset": ("DELETE", f"{_SANDBOX}/secrets/{{name}}"),
    "snapshot-save": ("POST", f"{_SANDBOX}/snapshots"),
    "snapshot-restore": ("POST", f"{_SANDBOX}/snapshots/{{name}}/restore"),
    "snapshot-list": ("GET", "snapshots"),
    "snapshot-delete": ("DELETE", "snapshots/{name}"),
    "snapshot-export": ("POST", "snapshots/{name}/export"),
    "snapshot-import": ("POST", "snapshots"),
    "volume-create": ("POST", "volumes"),
    "volume-list": ("GET", "volumes"),
    "volume-delete": ("DELETE", "volumes/{name}"),
    "image-build": ("POST", "images"),
    "image-list": ("GET", "images"),
    "image-delete": ("DELETE", "images/{name}"),
}

_CREATING = (
    "create",
    "expose",
    "preview",
    "clone",
    "spawn",
    "snapshot-save",
    "snapshot-import",
    "volume-create",
    "image-build",
    "promote",
)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    """The path below PREFIX. `{id}` is the field `sandbox`, and any other name in braces is that field."""
    operation: Operation[Any, Any]

    @property
    def action(self) -> Literal["read", "write", "execute"]:
        """The permission to ask Jupyter's authorizer for. Package managers and Git can run code that they fetch."""
        takes_code = {"command", "code", "build_arg"} & set(self.operation.request.__struct_fields__)
        if takes_code or self.operation.words[0] in ("install", "git"):
            return "execute"
        return "read" if self.method == "GET" else "write"

    @property
    def status(self) -> int:
        return 201 if self.operation.name in _CREATING else 200

    @property
    def is_download(self) -> bool:
        return (self.method, self.path) == ("GET", _FILE)

    @property
    def is_upload(self) -> bool:
        return (self.method, self.path) == ("PUT", _FILE)

    @property
    def takes_json(self) -> bool:
        """True if the fields are in a JSON body. Otherwise they are in the query."""
        return self.method in ("POST", "PUT") and not self.is_upload

    @functools.cached_property
    def in_path(self) -> dict[str, str]:
        """The field for each name in braces."""
        names = (part[1:-1] for part in self.path.split("/") if part.startswith("{"))
        return {name: "sandbox" if name == "id" else name for name in names}

    @functools.cached_property
    def argument_fields(self) -> dict[str, FieldInfo]:
        """The fields that are left for the body or the query."""
        taken = {"sandbox", *self.in_path.values()}
        if "id" in self.in_path and issubclass(self.operation.request, m.HistoricalRequest):
            taken.add("folder")
        return {field.name: field for field in fields(self.operation.request) if field.name not in taken}

    def match(self, path: str) -> dict[str, str] | None:
        """Return the fields in a path, still percent-encoded, or None if the path is not this route's."""
        pattern = self.path.split("/")
        parts = path.split("/", len(pattern) - 1) if self.path == _FILE else path.removesuffix("/").split("/")
        if len(parts) != len(pattern) or not all(parts):
            return None
        found = {}
        for part, expected in zip(parts, pattern, strict=True):
            if expected.startswith("{"):
                found[self.in_path[expected[1:-1]]] = part
            elif part != expected:
                return None
        return found


@functools.cache
def routes() -> list[Route]:
    """Return all routes. An operation that works after its sandbox has ended gets a second one, by folder."""
    historical = [operation for operation in offered("rest") if issubclass(operation.request, m.HistoricalRequest)]
    return [*map(_route, offered("rest")), *(_route(operation, by_folder=True) for operation in historical)]


def matching(path: str) -> dict[str, tuple[Route, dict[str, str]]]:
    """Return the routes that match a path below PREFIX, by method, each with the fields in that path."""
    return {route.method: (route, found) for route in routes() if (found := route.match(path)) is not None}


def _route(operation: Operation[Any, Any], by_folder: bool = False) -> Route:
    if operation.name in _FIXED:
        return Route(*_FIXED[operation.name], operation)
    start = [_SANDBOX] if issubclass(operation.request, m.Addressed) and not by_folder else []
    return Route("GET" if operation.reads else "POST", "/".join([*start, *operation.words]), operation)
