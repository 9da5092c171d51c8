"""The entries of a profile's `mounts` and `volumes`, as the user writes them."""

import posixpath
from dataclasses import dataclass

from ..text import quoted
from . import values
from .folders import LAYER, SYSTEM, WORKSPACE, within

MAX_MOUNTS = 100
_MOUNT_KEYS = ("source", "target", "mode")

MAX_ATTACHED = 32


@dataclass(frozen=True)
class MountSpec:
    """One entry of `mounts`, before it is checked against the host."""

    source: str
    """The path on the host. It may begin with ~/."""
    target: str | None = None
    """The path in the box. None means the same path as on the host."""
    mode: str = "ro"


def read_mounts(value: object) -> tuple[MountSpec, ...]:
    if not isinstance(value, list):
        raise ValueError('it must be a list, as in [{ source = "~/data", target = "/data" }]')
    if len(value) > MAX_MOUNTS:
        raise ValueError(f"it has {len(value)} entries, and the limit is {MAX_MOUNTS}")
    return tuple(map(read_mount, value))


def read_mount(value: object) -> MountSpec:
    entry = {"source": value} if isinstance(value, str) else values.table_with_keys(value, _MOUNT_KEYS, "a mount")
    if "source" not in entry:
        raise ValueError('each mount needs a source, as in { source = "~/data" }')
    return MountSpec(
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


@dataclass(frozen=True)
class VolumeSpec:
    """One entry of `volumes`, before the volume is looked up."""

    name: str
    target: str
    writable: bool


def read_volumes(value: object) -> tuple[VolumeSpec, ...]:
    """Read a table such as { "/models" = "models:ro" }. A volume at LAYER replaces the sandbox's own layer."""
    if len(table := values.table(value)) > MAX_ATTACHED:
        raise ValueError(f"it has {len(table)} entries, and the limit is {MAX_ATTACHED}")
    volumes = tuple(_read_volume(target, values.text(text)) for target, text in table.items())
    if len({volume.name for volume in volumes}) < len(volumes):
        raise ValueError("a volume is named twice")
    return volumes


def _read_volume(target: str, text: str) -> VolumeSpec:
    if not target.startswith("/"):
        raise ValueError(f'{quoted(target)} is not a full path. The path comes first, as in "/models" = "models"')
    target = read_target(target)
    name, colon, mode = text.partition(":")
    writable = not colon or values.choice("ro", "rw")(mode) == "rw"
    if target == LAYER and not writable:
        raise ValueError(f"{LAYER} must be writable. To start many sandboxes from the same files, use a snapshot")
    is_taken = any(within(target, path) or within(path, target) for path in (*SYSTEM, WORKSPACE))
    if target != LAYER and (is_taken or target == "/tmp"):
        raise ValueError(f'the sandbox has its own {quoted(target)}. Choose another path, such as "/data"')
    return VolumeSpec(values.name(name), target, writable)
