"""Volumes as the user names them, before they are looked up."""

from dataclasses import dataclass

from ..text import quoted
from . import values
from .folders import LAYER, SYSTEM, WORKSPACE, within
from .mounts import read_target

MAX_ATTACHED = 32


@dataclass(frozen=True)
class Wanted:
    name: str
    target: str
    writable: bool


def read_volumes(value: object) -> tuple[Wanted, ...]:
    """A table such as { "/models" = "models:ro" }. One at LAYER takes the place of the sandbox's own files."""
    if len(table := values.table(value)) > MAX_ATTACHED:
        raise ValueError(f"it has {len(table)} entries, and the limit is {MAX_ATTACHED}")
    found = tuple(_wanted(target, values.text(text)) for target, text in table.items())
    if len({volume.name for volume in found}) < len(found):
        raise ValueError("a volume is named twice")
    return found


def _wanted(target: str, text: str) -> Wanted:
    if not target.startswith("/"):
        raise ValueError(f'{quoted(target)} is not a full path. The path comes first, as in "/models" = "models"')
    target, (name, colon, mode) = read_target(target), text.partition(":")
    writable = not colon or values.choice("ro", "rw")(mode) == "rw"
    if target == LAYER and not writable:
        raise ValueError(f"{LAYER} must be writable. To start many sandboxes from the same files, use a snapshot")
    is_taken = any(within(target, path) or within(path, target) for path in (*SYSTEM, WORKSPACE))
    if target != LAYER and (is_taken or target == "/tmp"):
        raise ValueError(f'the sandbox has its own {quoted(target)}. Choose another path, such as "/data"')
    return Wanted(values.name(name), target, writable)
