"""The tools whose downloads a sandbox may be shown, and where each keeps them."""

from dataclasses import dataclass

from . import values

OWN = "/cache"
"""The writable layer, in the box."""
HOSTS = "/cache-host"


@dataclass(frozen=True)
class CacheStore:
    """One folder of downloads. A pattern is for a path within it, and its * stops at a slash."""

    tool: str
    name: str
    variable: str
    """What points the guest's tool at the layer."""
    places: tuple[str, ...]
    """Where it may be on the host, best first. One whose variable is unset is passed over."""
    inner: str = ""
    """The part of that folder that is shown."""
    hidden: tuple[str, ...] = ()
    """Paths in it that can hold a token. The guest does not see them."""
    only: tuple[str, ...] = ("*",)
    """Of the names at its top, those that the layer gets."""
    fixed: tuple[str, ...] = ()
    """Folders whose content never changes."""
    unpacked: str = ""
    """A file that marks a folder as one that the tool must unpack for itself."""


def _in_cache_home(name: str) -> tuple[str, ...]:
    return f"$XDG_CACHE_HOME/{name}", f"~/.cache/{name}", f"~/Library/Caches/{name}"


_HF_HOMES = ("$HF_HOME", *_in_cache_home("huggingface"))
STORES = (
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
TOOLS = tuple(dict.fromkeys(store.tool for store in STORES))
TOKEN_FILES = ("$HF_TOKEN_PATH", *(f"{home}/token" for home in _HF_HOMES))
"""No folder that holds one of these is shown, even before it is there."""


def read_caches(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return TOOLS if value else ()
    if not isinstance(value, list):
        raise ValueError('it must be true or false, with no quotes, or a list such as ["huggingface", "pip"]')
    return tuple(dict.fromkeys(values.many(values.choice(*TOOLS))(value)))
