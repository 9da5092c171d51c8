"""Presets such as @pip. Each is read from its package manager's own settings, so a company's mirror needs no setup.

The hosts of @huggingface and @github are listed here, since no tool's settings name them.
"""

from collections.abc import Iterable

from ...policy.rules import Rule
from . import apk, apt, cargo, conda, npm, pip
from .base import STAND_IN_TOKEN, ConfigFiles, Credential, Preset, PresetBuilder, PresetContext, is_remote, parse_mirror

__all__ = ["STAND_IN_TOKEN", "VARIABLES", "Credential", "Preset", "PresetContext", "mentioned_variables", "read"]

_HF_MIRROR = "HF_ENDPOINT"
_HF_COPIED = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")

# The storage hosts under these are renamed often. Users' own apps are under another domain.
_HUGGING_FACE = ("huggingface.co", "*.huggingface.co", "hf.co", "*.hf.co")
# No wildcards here, since users' pages and an open image proxy have the same suffixes.
_GITHUB = (
    *("github.com", "api.github.com", "codeload.github.com", "gist.github.com", "lfs.github.com"),
    *(f"{name}.githubusercontent.com" for name in ("raw", "gist", "media", "objects", "release-assets")),
    *("github-releases.githubusercontent.com", "github-cloud.githubusercontent.com", "github-cloud.s3.amazonaws.com"),
)


def _read_hugging_face(context: PresetContext) -> Preset:
    builder = PresetBuilder(ConfigFiles("huggingface", context, f"Correct {_HF_MIRROR}."))
    builder.preset.env = {name: context.variables[name] for name in _HF_COPIED if name in context.variables}
    # Each download would otherwise end with a POST of statistics, and so with a notice that it was refused.
    builder.preset.env["HF_XET_TELEMETRY_ENABLED"] = "0"
    host = None
    if url := context.variables.get(_HF_MIRROR, "").strip():
        if not is_remote(url):
            raise builder.config.malformed(_HF_MIRROR, "it is not an http or https URL")
        mirror = parse_mirror(url, _HF_MIRROR)
        host = mirror.endpoint.host
        builder.preset.env[_HF_MIRROR] = builder.add_mirror(mirror)
    if host in (None, *_HUGGING_FACE):
        builder.allow(_rules(_HUGGING_FACE))
    return builder.finish()


def _read_github(context: PresetContext) -> Preset:
    return Preset(_rules(_GITHUB))


def _rules(hosts: tuple[str, ...]) -> list[Rule]:
    return [Rule(host, 443, mirror=True) for host in hosts]


_READERS = {
    "@pip": pip.read,
    "@npm": npm.read,
    "@conda": conda.read,
    "@apt": apt.read,
    "@apk": apk.read,
    "@cargo": cargo.read,
    "@huggingface": _read_hugging_face,
    "@github": _read_github,
}
_MENTIONED = {"@npm": npm.mentioned_variables, "@conda": conda.mentioned_variables}
_TOOL_VARIABLES = dict.fromkeys(name for tool in (pip, npm, conda, apt, apk, cargo) for name in tool.VARIABLES)
VARIABLES = (*_TOOL_VARIABLES, _HF_MIRROR, *_HF_COPIED)


def read(name: str, context: PresetContext) -> Preset:
    """Read the preset with this name, such as "@pip". This blocks; call it in a thread."""
    return _READERS[name](context)


def mentioned_variables(names: Iterable[object], context: PresetContext) -> list[str]:
    """Return the environment variables that these presets' settings files refer to, as in `${TOKEN}`.

    They are needed in addition to VARIABLES. This blocks; call it in a thread.
    """
    wanted = set(names)
    return sorted({variable for name, find in _MENTIONED.items() if name in wanted for variable in find(context)})
