"""A cache of resolved paths for the making of one plan, which asks about the same few folders hundreds of times.

Every start makes a plan, even a warm one, and the cache saves about a third of the plan's CPU time.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

_known: ContextVar[dict[str, str]] = ContextVar("known")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Cache the results of `real` inside this block, in this thread only."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def real(path: str) -> str:
    """Return `os.path.realpath(path)`, reusing the results for its parents inside `remembering`."""
    if (known := _known.get(None)) is None:
        return os.path.realpath(path)
    if path not in known:
        parent, _, name = path.rpartition("/")
        is_plain = path.startswith("/") and name not in ("", ".", "..")
        place = f"{real(parent or '/').rstrip('/')}/{name}" if is_plain else path
        known[path] = place if is_plain and not os.path.islink(place) else os.path.realpath(place)
    return known[path]


def place_of(path: str) -> str:
    """Return the real location of a path itself, without following a final symlink."""
    return os.path.join(real(os.path.dirname(path)), os.path.basename(path))
