"""How a kernel's process was when it started, so that only what its code has changed is saved."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys

from ...wire import records

PATH = list(sys.path)
LOGGERS = frozenset(logging.root.manager.loggerDict)
_VARIABLES = dict(os.environ)
_FOLDER = os.getcwd()


def changed_variables() -> dict[str, str]:
    """Without the gateway's, which the next kernel gets as they then are."""
    delivered = {}
    with contextlib.suppress(OSError, ValueError), open(records.ENV_FILE) as file:
        delivered = json.load(file)
    return {
        name: value for name, value in os.environ.items() if value not in (_VARIABLES.get(name), delivered.get(name))
    }


def way_to_working_folder() -> str:
    try:
        return portable(os.getcwd())
    except OSError:
        return "."


def portable(path: str) -> str:
    """Make a path relative to the kernel's first folder if it is below that. A clone's workspace has another path."""
    return os.path.relpath(path, _FOLDER) if f"{path}/".startswith(f"{_FOLDER}/") else path


def absolute(path: str) -> str:
    """Undo `portable`."""
    return os.path.join(_FOLDER, path)
