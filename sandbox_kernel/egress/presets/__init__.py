"""Presets such as @pip. Each is read from its package manager's own settings, so a company's mirror needs no setup."""

from collections.abc import Iterable

from . import apk, apt, cargo, conda, hubs, npm, pip
from .base import STAND_IN_TOKEN, Credential, Preset, PresetContext

__all__ = ["STAND_IN_TOKEN", "VARIABLES", "Credential", "Preset", "PresetContext", "mentioned_variables", "read"]

_READERS = {
    "@pip": pip.read,
    "@npm": npm.read,
    "@conda": conda.read,
    "@apt": apt.read,
    "@apk": apk.read,
    "@cargo": cargo.read,
    "@huggingface": hubs.read_hugging_face,
    "@github": hubs.read_github,
}
_MENTIONED = {"@npm": npm.mentioned_variables, "@conda": conda.mentioned_variables}
VARIABLES = tuple(dict.fromkeys(name for tool in (pip, npm, conda, apt, apk, cargo, hubs) for name in tool.VARIABLES))


def read(name: str, context: PresetContext) -> Preset:
    """Read the preset with this name, such as "@pip". This blocks; call it in a thread."""
    return _READERS[name](context)


def mentioned_variables(names: Iterable[object], context: PresetContext) -> list[str]:
    """Return the environment variables that these presets' settings files refer to, as in `${TOKEN}`.

    They are needed in addition to VARIABLES. This blocks; call it in a thread.
    """
    wanted = set(names)
    return sorted({variable for name, find in _MENTIONED.items() if name in wanted for variable in find(context)})
