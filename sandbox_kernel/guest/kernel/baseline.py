"""The state of a kernel's process at its start, so that a save holds only what the notebook's code has changed."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys

from ...wire import records

PATH = list(sys.path)
LOGGERS = frozenset(logging.root.manager.loggerDict)
_ENV = dict(os.environ)
_FOLDER = os.getcwd()


def changed_env() -> dict[str, str]:
    """Return the environment variables that the code has set. The next kernel gets the gateway's from the gateway."""
    delivered = {}
    with contextlib.suppress(OSError, ValueError), open(records.ENV_FILE) as file:
        delivered = json.load(file)
    return {name: value for name, value in os.environ.items() if value not in (_ENV.get(name), delivered.get(name))}


def working_folder() -> str:
    """Return the current folder as `portable` writes it, or "." if that folder has been deleted."""
    try:
        return portable(os.getcwd())
    except OSError:
        return "."


def portable(path: str) -> str:
    """Make a path relative to the kernel's first folder if it is below that. A clone's workspace has another path."""
    return os.path.relpath(path, _FOLDER) if f"{path}/".startswith(f"{_FOLDER}/") else path


def absolute(path: str) -> str:
    """Turn a path from `portable` back into an absolute path."""
    return os.path.join(_FOLDER, path)
