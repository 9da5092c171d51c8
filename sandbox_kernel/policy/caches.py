"""The tools whose download caches a sandbox may read, and where each tool keeps its cache."""

from dataclasses import dataclass

from . import values

OWN = "/cache"
"""The path in the box of the sandbox's writable cache layer."""
HOSTS = "/cache-host"
"""The path in the box of the host's read-only caches."""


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
"""Where Hugging Face keeps its token. No folder above one of these is shared, even if the file is missing."""


def read_caches(value: object) -> tuple[str, ...]:
    if isinstance(value, bool):
        return TOOLS if value else ()
    if not isinstance(value, list):
        raise ValueError('it must be true or false, with no quotes, or a list such as ["huggingface", "pip"]')
    return tuple(dict.fromkeys(values.many(values.choice(*TOOLS))(value)))
