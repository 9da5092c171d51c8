"""The entries of `mounts`. Readers raise ValueError with a message for the user."""

import posixpath
from dataclasses import dataclass

from ..errors import suggest
from ..text import quoted
from . import values

MAX_MOUNTS = 100
_KEYS = ("source", "target", "mode")


@dataclass(frozen=True)
class Share:
    source: str
    """On the host. It may begin with ~/."""
    target: str | None = None
    """In the box. None is the same path."""
    mode: str = "ro"


def read_mounts(value: object) -> tuple[Share, ...]:
    if not isinstance(value, list):
        raise ValueError('it must be a list, as in [{ source = "~/data", target = "/data" }]')
    if len(value) > MAX_MOUNTS:
        raise ValueError(f"it has {len(value)} entries, and the limit is {MAX_MOUNTS}")
    return tuple(map(read_mount, value))


def read_mount(value: object) -> Share:
    entry = {"source": value} if isinstance(value, str) else values.table(value)
    for key in entry:
        if key not in _KEYS:
            raise ValueError(f"{quoted(key)} is not a key of a mount. {suggest(key, _KEYS)}")
    if "source" not in entry:
        raise ValueError('each mount needs a source, as in { source = "~/data" }')
    return Share(
        _path(entry["source"], ("/", "~/")),
        read_target(entry["target"]) if "target" in entry else None,
        values.choice("ro", "rw")(entry.get("mode", "ro")),
    )


def read_target(value: object) -> str:
    return _path(value, ("/",))


def _path(value: object, starts: tuple[str, ...]) -> str:
    written = values.text(value)
    if not f"{written}/".startswith(starts) or not 0 < len(written) < 4096:
        raise ValueError(f"{quoted(written)} must be a full path, beginning with {' or '.join(starts)}")
    if ".." in written.split("/"):
        raise ValueError(f"{quoted(written)} must be written without ..")
    return posixpath.normpath(written).replace("//", "/")
