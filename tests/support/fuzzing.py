"""Hooks for schemathesis. They lead its calls to real sandboxes, and keep them short and inside the test's world."""

import zlib
from urllib.parse import urlencode

import schemathesis

from jupyter_ext.rest.routes import routes

_ROUTES = {f"{route.method} /{route.path}": route for route in routes()}
_SPOILING = {"destroy": "doomed", "reset": "spare", "net-lock": "spare"}
_ONE_NAME = str.maketrans("/.~", "___")
_REAL = {"by": "1s", "job": "job", "path": "file", "source": "file", "rule": "a.test", "timeout": "9s", "url": "origin"}
"""Values that name real things. Random ones never would, and then only error replies would be checked."""
_LONGEST_URL, _MOST_VALUES = 60_000, 1000


@schemathesis.hook
def filter_case(context, case):
    """Skip a URL that is too long or has too many values, since Tornado refuses it before any handler runs."""
    query = urlencode(case.query or {}, doseq=True)
    return len(query) + len(urlencode(case.path_parameters or {})) < _LONGEST_URL and query.count("&") < _MOST_VALUES


@schemathesis.hook
def map_case(context, case):
    route = _ROUTES[case.operation.label]
    given = case.body if route.takes_json else case.query
    sandbox = (case.path_parameters or {}).get("id")
    dice = zlib.crc32(ascii((sandbox, given)).encode())
    # It takes ids from replies too, so what would spoil `box` is never left to chance.
    if _is_text(sandbox) and sandbox and (dice % 8 or route.operation.name in _SPOILING):
        case.path_parameters = {**case.path_parameters, "id": _SPOILING.get(route.operation.name, "box")}
    if not isinstance(given, dict):
        return case
    given = dict(given)
    for name, field in route.argument_fields.items():
        # The product confines these. The machine must be safe even if it did not.
        if field.is_host_path and isinstance(given.get(name), str):
            given[name] = given[name].translate(_ONE_NAME)
        if dice % 3 and name in _REAL and _is_text(given.get(name)) and given[name]:
            given[name] = _REAL[name]
    # The system chooses a free port, so that none of the machine's own is taken.
    if type(given.get("host_port")) in (int, float) and 1 <= given["host_port"] <= 65535 and not given["host_port"] % 1:
        del given["host_port"]
    # This world has no Docker, so any other image is rightly a 503.
    if _is_text(given.get("image")):
        given["image"] = "host"
    # Another language needs Deno, which takes seconds to start and may not be there.
    if given.get("language") in ("javascript", "typescript"):
        given["language"] = "python"
    if str(given.get("follow")).lower() == "true" or route.operation.name == "install":
        timeout = given.get("timeout")
        if timeout is None or _is_text(timeout) or (type(timeout) in (int, float) and timeout > 0):
            given["timeout"] = 0.05
    setattr(case, "body" if route.takes_json else "query", given)
    return case


@schemathesis.check
def the_schema_is_no_wider_than_the_decoder(context, response, case):
    is_valid = case.meta and case.meta.generation.mode.is_positive
    if is_valid and response.status_code == 400 and response.content:
        message = response.json()["message"]
        assert not message.startswith("The request for"), message


@schemathesis.check
def an_error_has_a_hint(context, response, case):
    if response.status_code >= 400 and response.content:
        assert all(response.json()[key] for key in ("reason", "message", "hint")), response.text


def _is_text(value):
    """Return True if the schema allows this text. Replacing any other value could make a wrong request right."""
    return isinstance(value, str) and len(value) <= 4096 and "\0" not in value and "%00" not in value
