"""The REST routes and their description, with no server."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest
from schemathesis.specs.openapi.definitions import OPENAPI_31

from jupyter_ext.rest.openapi import describe
from jupyter_ext.rest.routes import PREFIX, matching, routes
from sandbox_kernel.api.messages import PRIVATE_FIELDS
from sandbox_kernel.api.operations import offered

ONE = "api/sandbox/sandboxes/{id}"


def test_each_operation_has_an_address():
    found = {route.operation.name: (route.method, f"{PREFIX}/{route.path}") for route in reversed(routes())}
    assert set(found) == {operation.name for operation in offered("rest")}
    assert [found[name] for name in ("create", "destroy", "write-bytes", "git-clone", "diff", "info")] == [
        ("POST", "api/sandbox/sandboxes"),
        ("DELETE", ONE),
        ("PUT", ONE + "/files/{path}"),
        ("POST", ONE + "/git/clone"),
        ("GET", ONE + "/diff"),
        ("GET", "api/sandbox/info"),
    ]


def test_no_route_hides_another():
    for route in routes():
        assert matching(re.sub(r"{\w+}", "x", route.path))[route.method][0] is route


def test_a_get_only_reads_and_running_programs_needs_execute():
    assert all((route.method == "GET") == route.operation.reads == (route.action == "read") for route in routes())
    executing = {route.operation.name for route in routes() if route.action == "execute"}
    assert executing >= {"exec", "bg", "run-code", "install", "git-clone", "git-commit"}
    assert not executing & {"apply", "net-allow", "secrets-set", "write-bytes"}


def test_a_query_can_spell_every_field_that_it_is_to_carry():
    kinds = {field.kind for route in routes() if not route.takes_json for field in route.argument_fields.values()}
    assert not kinds & {"pairs", "other"}


def test_the_description_is_openapi_and_hides_what_is_private():
    description = describe("/base/")
    jsonschema.validate(description, OPENAPI_31)
    assert description["servers"] == [{"url": "/base/api/sandbox"}]
    operations = [operation for path in description["paths"].values() for operation in path.values()]
    assert len({operation["operationId"] for operation in operations}) == len(routes())
    inputs = json.dumps([(operation["parameters"], operation.get("requestBody")) for operation in operations])
    assert not any(f'"{name}"' in inputs for name in PRIVATE_FIELDS)
    assert "Caller" not in description["components"]["schemas"]
    body = description["paths"]["/sandboxes/{id}/exec"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert (body["required"], body["properties"]["stdin"]["description"]) == (
        ["command"],
        "The text to give the command as its input.",
    )


@pytest.mark.slow
def test_loading_the_extension_leaves_the_heavy_parts_out():
    code = "import sys, jupyter_ext.server; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "jupyter_ext.rest" in loaded
    assert not loaded & {"jupyter_ext.rest.openapi", "sandbox_kernel.gateway", "docker", "click", "watchfiles", "mcp"}
