"""An operation's fields, from a request's path, query and body. The operation itself then checks them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec

from sandbox_kernel.api import messages as m
from sandbox_kernel.api.lifecycle import UNTIL_DISCONNECT
from sandbox_kernel.api.operation import FieldInfo, fields
from sandbox_kernel.errors import SandboxError
from sandbox_kernel.text import quoted
from sandbox_kernel.wire.names import spell, unspell

from .routes import Route

# JupyterLab adds the time to each URL as a bare number, to get past caches.
_JUPYTERS = re.compile(r"token|_xsrf|no_track_activity|[0-9]{13,}")
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")


def gather(
    route: Route, in_path: Mapping[str, str], query: Mapping[str, Sequence[bytes]], body: bytes
) -> dict[str, Any]:
    given = _from_query(route, query)
    if route.takes_json and given:
        message = f"{quoted(next(iter(given)))} is in the URL's query."
        raise SandboxError("bad_request", message, f"A {route.method} takes its arguments as JSON, in the body.")
    if body and route.method != "GET":
        try:
            given |= msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise route.operation.refusal(error) from None
    for name in given:
        if name not in route.free:
            raise _unknown(route, name)
    if "lifetime" in route.free and given.get("lifetime") == UNTIL_DISCONNECT:
        raise SandboxError(
            "bad_request",
            "A lifetime of `connection` has no meaning over REST, where each request stands alone.",
            "Give a time such as 1h, and extend it as needed.",
        )
    if (
        "sandbox" not in in_path
        and issubclass(route.operation.request, m.HistoricalRequest)
        and given.get("folder") is None
    ):
        given["folder"] = "."
    for field in fields(route.operation.request):
        if field.name in in_path:
            text = _text(field, unquote_to_bytes(in_path[field.name].encode("latin-1")))
            given[field.name] = _value(field, text) if field.kind == "integer" else text
    return given


def _from_query(route: Route, query: Mapping[str, Sequence[bytes]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, values in query.items():
        if _JUPYTERS.fullmatch(name):
            continue
        name = "paths" if (route.operation.name, name) == ("diff", "path") else name
        if name not in route.free:
            raise _unknown(route, name)
        field = route.free[name]
        texts = [_text(field, value) for value in values]
        if field.kind == "texts":
            given.setdefault(name, []).extend(texts)
        elif texts[1:]:
            raise route.operation.refusal(ValueError(f"`{name}` is given more than once"))
        else:
            given[name] = _value(field, texts[0])
    return given


def _value(field: FieldInfo, text: str) -> object:
    """What is no flag or number stays text, for the operation to refuse in its own words."""
    is_literal = field.kind != "text" and _LITERAL.fullmatch(text.lower())
    return msgspec.json.decode(text.lower()) if is_literal else text


def _text(field: FieldInfo, data: bytes) -> str:
    if field.is_spelled:  # a file's name may come as its bytes, or as `ls` spells it
        return spell(unspell(data.decode(errors="surrogateescape")))
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise SandboxError(
            "bad_request", "A part of the URL is not valid UTF-8.", "Encode it as UTF-8, and percent-encode that."
        ) from None


def _unknown(route: Route, name: str) -> SandboxError:
    error = route.operation.refusal(ValueError(f"Object contains unknown field `{name}`"))
    is_in_url = name in route.in_path.values()
    return SandboxError(error.reason, error.message, "It is in the URL's path already.") if is_in_url else error
