"""Writing the little TOML that a guest's uv and cargo need."""

import json
from collections.abc import Mapping


def dumps(document: Mapping[str, object]) -> str:
    return "".join(f"{_value(key)} = {_value(value)}\n" for key, value in document.items())


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_value(key)} = {_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
