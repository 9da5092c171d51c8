"""The @huggingface and @github presets. Their hosts are listed here, since no tool's settings name them."""

from ...policy.rules import Rule
from . import base
from .base import ConfigFiles, Preset, PresetBuilder, PresetContext

_MIRROR = "HF_ENDPOINT"
_COPIED = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")
VARIABLES = (_MIRROR, *_COPIED)

# The storage hosts under these are renamed often. Users' own apps are under another domain.
_HUGGING_FACE = ("huggingface.co", "*.huggingface.co", "hf.co", "*.hf.co")
# No wildcards here, since users' pages and an open image proxy have the same suffixes.
_GITHUB = (
    *("github.com", "api.github.com", "codeload.github.com", "gist.github.com", "lfs.github.com"),
    *(f"{name}.githubusercontent.com" for name in ("raw", "gist", "media", "objects", "release-assets")),
    *("github-releases.githubusercontent.com", "github-cloud.githubusercontent.com", "github-cloud.s3.amazonaws.com"),
)


def read_hugging_face(context: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("huggingface", context, f"Correct {_MIRROR}."))
    builder.preset.env = {name: context.variables[name] for name in _COPIED if name in context.variables}
    # Each download would otherwise end with a POST of statistics, and so with a notice that it was refused.
    builder.preset.env["HF_XET_TELEMETRY_ENABLED"] = "0"
    host = None
    if url := context.variables.get(_MIRROR, "").strip():
        if not base.is_remote(url):
            raise builder.config.malformed(_MIRROR, "it is not an http or https URL")
        mirror = base.parse_mirror(url, _MIRROR)
        host = mirror.endpoint.host
        builder.preset.env[_MIRROR] = builder.add_mirror(mirror)
    if host in (None, *_HUGGING_FACE):
        builder.allow(_rules(_HUGGING_FACE))
    return builder.finish()


def read_github(context: PresetContext) -> Preset:
    return Preset(_rules(_GITHUB))


def _rules(hosts: tuple[str, ...]) -> list[Rule]:
    return [Rule(host, 443, mirror=True) for host in hosts]
