"""Reading the context that the `docker` command would use, from its own files."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import suggest
from ..text import printable, quoted
from .base import EngineUnavailable

VARIABLES = ("DOCKER_CONTEXT", "DOCKER_CONFIG", "HOME")

_MAX_FILE_BYTES = 1 << 20
_CHOOSE = "`docker context ls` lists them, and `docker context use NAME` picks one."


class Context(NamedTuple):
    name: str
    host: str
    cert_path: str | None
    files: tuple[str, ...]
    """Those that chose it and describe it."""


def home(variables: Mapping[str, str]) -> str:
    return variables.get("HOME") or os.path.expanduser("~")


def current(variables: Mapping[str, str]) -> Context | None:
    """None for the default one. As for that command, DOCKER_HOST outranks DOCKER_CONTEXT, and that the file."""
    if variables.get("DOCKER_HOST"):
        return None
    folder = variables.get("DOCKER_CONFIG") or f"{home(variables)}/.docker"
    if not os.path.isabs(folder):  # it would mean a notebook's folder
        raise EngineUnavailable(f"DOCKER_CONFIG is {quoted(folder)}, which is not a full path.", "Correct it.")
    config = f"{folder}/config.json"
    name = variables.get("DOCKER_CONTEXT") or _text(config, "currentContext")
    if not name or name == "default":
        return None
    key = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    about, keys = f"{folder}/contexts/meta/{key}/meta.json", f"{folder}/contexts/tls/{key}/docker"
    if not (host := _text(about, "Endpoints", "docker", "Host")):
        known = _names(f"{folder}/contexts/meta")
        raise EngineUnavailable(
            f"Docker has no context {quoted(name)}.", printable(f"{suggest(name, known)} {_CHOOSE}")
        )
    return Context(name, host, keys if os.path.isdir(keys) else None, (config, about))


def _names(folder: str) -> list[str]:
    keys = os.listdir(folder) if os.path.isdir(folder) else []
    return ["default", *filter(None, (_text(f"{folder}/{key}/meta.json", "Name") for key in keys))]


def _text(path: str, *keys: str) -> str | None:
    """None if the file or a key is missing. Going on past a broken file could pick another daemon."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            found: Any = json.loads(file.read(_MAX_FILE_BYTES).strip() or b"{}")
        for key in keys:
            found = (found or {}).get(key)
        if not isinstance(found, str | None):
            raise ValueError
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not as Docker writes it, or is over 1 MiB"
        hint = "Correct it, or name the daemon in DOCKER_HOST."
        raise EngineUnavailable(printable(f"Docker's settings cannot be read from {path}: {why}."), hint) from None
    return found
