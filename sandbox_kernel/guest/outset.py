"""How a kernel's process was when it started, so that only what its code has changed is saved."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from ..wire import records

PATH = list(sys.path)
_VARIABLES = dict(os.environ)
_FOLDER = os.getcwd()


def changed_variables() -> dict[str, str]:
    """Without the gateway's, which the next kernel gets as they then are."""
    delivered = {}
    with contextlib.suppress(OSError, ValueError), open(records.VARIABLES) as file:
        delivered = json.load(file)
    return {
        name: value for name, value in os.environ.items() if value not in (_VARIABLES.get(name), delivered.get(name))
    }


def way_to_working_folder() -> str:
    """Relative where it can be, since a clone's workspace has another path."""
    try:
        now = os.getcwd()
    except OSError:
        return "."
    return os.path.relpath(now, _FOLDER) if f"{now}/".startswith(f"{_FOLDER}/") else now
