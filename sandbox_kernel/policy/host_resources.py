"""What a profile asks of its machine, as the user writes it: `mounts`, `volumes`, `caches` and `gpus`."""

import posixpath
from dataclasses import dataclass

from ..text import quoted
from . import values
from .folders import LAYER, SYSTEM, WORKSPACE, overlaps_any

MAX_MOUNTS = 100
_MOUNT_KEYS = ("source", "target", "mode")

MAX_ATTACHED = 32

OWN_CACHES = "/cache"
"""The path in the box of the sandbox's writable cache layer."""
HOST_CACHES = "/cache-host"
"""The path in the box of the host's read-only caches."""

ALL_GPUS = 1024
"""The count that means every GPU."""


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
    is_taken = overlaps_any(target, (*SYSTEM, WORKSPACE))
    if target != LAYER and (is_taken or target == "/tmp"):
        raise ValueError(f'the sandbox has its own {quoted(target)}. Choose another path, such as "/data"')
    return VolumeSpec(values.name(name), target, writable)


@dataclass(frozen=True)
class CacheStore:
    """One tool's cache folder. Each pattern is for a path inside it, and its * does not match a slash."""

    tool: str
    name: str
    variable: str
    """The environment variable that points the guest's tool at the cache layer."""
    places: tuple[str, ...]
    """Where the cache may be on the host, likeliest first. A place whose variable is unset is skipped."""
    inner: str = ""
    """The subfolder that is shared, if not the whole folder."""
    hidden: tuple[str, ...] = ()
    """Patterns for the paths that can hold a token. The guest does not see them."""
    only: tuple[str, ...] = ("*",)
    """Patterns for the top-level names that are linked into the layer."""
    fixed: tuple[str, ...] = ()
    """Patterns for the folders whose content never changes."""
    unpacked: str = ""
    """A file that marks a folder as an unpacked package, which the guest's tool must unpack for itself."""


def _in_cache_home(name: str) -> tuple[str, ...]:
    return f"$XDG_CACHE_HOME/{name}", f"~/.cache/{name}", f"~/Library/Caches/{name}"


_HF_HOMES = ("$HF_HOME", *_in_cache_home("huggingface"))
CACHE_STORES = (
    CacheStore(
        "huggingface",
        "huggingface-hub",
        "HF_HUB_CACHE",
        ("$HF_HUB_CACHE", "$HUGGINGFACE_HUB_CACHE", *(f"{home}/hub" for home in _HF_HOMES)),
    ),
    CacheStore(
        "huggingface",
        "huggingface-datasets",
        "HF_DATASETS_CACHE",
        ("$HF_DATASETS_CACHE", *(f"{home}/datasets" for home in _HF_HOMES)),
    ),
    CacheStore("torch", "torch", "TORCH_HOME", ("$TORCH_HOME", *_in_cache_home("torch")), "hub"),
    CacheStore("pip", "pip", "PIP_CACHE_DIR", ("$PIP_CACHE_DIR", *_in_cache_home("pip")), only=("http*", "wheels")),
    CacheStore(
        "uv",
        "uv",
        "UV_CACHE_DIR",
        ("$UV_CACHE_DIR", *_in_cache_home("uv")),
        hidden=("git-v0",),
        only=("archive-v*", "wheels-v*", "simple-v*", "sdists-v*"),
        fixed=("archive-v*/*",),
    ),
    CacheStore("npm", "npm", "npm_config_cache", ("$npm_config_cache", "$NPM_CONFIG_CACHE", "~/.npm"), "_cacache"),
    CacheStore(
        "conda",
        "conda",
        "CONDA_PKGS_DIRS",
        ("$CONDA_PKGS_DIRS", "$CONDA_BASE/pkgs", "$MAMBA_ROOT_PREFIX/pkgs", "~/.conda/pkgs", "~/micromamba/pkgs"),
        # mamba has a folder for each channel, named as its URL is.
        hidden=("urls", "urls.txt", "cache", *(f"http*/{'*/' * depth}urls.txt" for depth in range(2, 6))),
        only=("*.conda", "*.tar.bz2", "http", "https"),
        unpacked="info/index.json",
    ),
)
_CACHE_TOOLS = tuple(dict.fromkeys(store.tool for store in CACHE_STORES))
TOKEN_FILES = ("$HF_TOKEN_PATH", *(f"{home}/token" for home in _HF_HOMES))
"""Where Hugging Face keeps its token. No folder above one of these is shared, even if the file is missing."""


def read_caches(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return _CACHE_TOOLS if value else ()
    if not isinstance(value, list):
        raise ValueError('it must be true or false, with no quotes, or a list such as ["huggingface", "pip"]')
    return tuple(dict.fromkeys(values.many(values.choice(*_CACHE_TOOLS))(value)))


@dataclass(frozen=True)
class Gpus:
    """A request for GPUs. It is false if it asks for none."""

    count: int = 0
    numbers: tuple[int, ...] = ()
    """The numbers of the GPUs, if the request is for particular ones."""

    def __bool__(self) -> bool:
        return self.count > 0

    def at_most(self, most: int) -> "Gpus":
        return Gpus(min(self.count, most), self.numbers[:most])


def read_gpus(value: object) -> Gpus:
    """Read a profile's `gpus`: "all", a count, or a list of GPU numbers."""
    if isinstance(value, list) and all(_is_gpu_number(item) for item in value):
        numbers = tuple(dict.fromkeys(value))
        return Gpus(len(numbers), numbers)
    try:
        return Gpus(read_gpu_count(value))
    except ValueError:
        raise ValueError('it must be "all", how many, as in 2, or which ones, as in [0, 3]') from None


def read_gpu_count(value: object) -> int:
    """Read a count of GPUs, where "all" and true mean ALL_GPUS."""
    if value is True or (isinstance(value, str) and value.strip().lower() == "all"):
        return ALL_GPUS
    if isinstance(value, int) and (value is False or _is_gpu_number(value)):
        return int(value)
    raise ValueError('it must be "all", or a whole number without quotes')


def _is_gpu_number(value: object) -> bool:
    return type(value) is int and 0 <= value < ALL_GPUS
