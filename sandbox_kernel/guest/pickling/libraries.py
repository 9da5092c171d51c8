"""The state inside libraries on which a notebook's results commonly depend: seeds, precision and logging."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from ..kernel import baseline

_STATES = (
    ("random", "getstate", "setstate"),
    ("numpy.random", "get_state", "set_state"),
    ("decimal", "getcontext", "setcontext"),
)


def capture() -> dict[str, Callable[[], None]]:
    """Return a function that puts back each piece of state, under the expression that a user would know it by."""
    found: dict[str, Callable[[], None]] = {}
    for name, getter, setter in _STATES:
        if get := getattr(sys.modules.get(name), getter, None):
            found[f"{name}.{getter}()"] = functools.partial(load_state, name, setter, get())
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if isinstance(logger, logging.Logger) and (settings := _settings_of(logger)):
            found[f"logging.getLogger({logger.name!r})"] = functools.partial(load_logger, logger, settings)
    return found


def load_state(module: str, setter: str, state: object) -> None:
    getattr(importlib.import_module(module), setter)(state)


def _settings_of(logger: logging.Logger) -> dict[str, Any]:
    """Return a logger's settings. A library's logger gets its handlers from the library, so only its level is kept."""
    package = logger.name.partition(".")[0]
    if logger.name in baseline.LOGGERS or (package in sys.modules and package != "__main__"):
        return {"level": logger.level} if logger.level else {}
    return {name: getattr(logger, name) for name in ("level", "propagate", "disabled", "handlers", "filters")}


def load_logger(logger: logging.Logger, settings: dict[str, Any]) -> None:
    vars(logger).update(settings)
    logger.setLevel(settings["level"])  # which also empties the cache of enabled levels
