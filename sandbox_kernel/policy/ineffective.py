"""Finding settings that seem to restrict a sandbox but do not, so that the user can be warned."""

import math
from collections.abc import Iterator, Sequence

from ..text import printable
from .schema import DEFAULT_PROFILE, LIMITS, SettingsFile
from .settings import Settings

_WORKSPACE_ACCESS = {"none": 0, "ro": 1, "copy": 1, "review": 2, "rw": 3}
_OUTPUT_FREEDOM = {"strict": 0, "framed": 1, "trusted": 2}


def lookalikes(files: Sequence[SettingsFile], profile: str) -> Iterator[tuple[SettingsFile, str, str]]:
    """Yield (file, name, likely name) for each profile whose name seems to misspell `profile` or "default".

    A profile that sets `inherit` is meant to be a separate one, since the default profile cannot set that.
    """
    for file in files:
        for name, keys in file.profiles.items():
            if name in (profile, DEFAULT_PROFILE) or not keys or "inherit" in keys:
                continue
            if _resembles_default(name.lower()):
                yield file, name, DEFAULT_PROFILE
            elif name.lower() == profile.lower():
                yield file, name, profile


def _resembles_default(name: str) -> bool:
    """Match "defaults" and "defualt", but not "default2" or "default-gpu"."""
    if not name.isalpha() or abs(len(name) - len(DEFAULT_PROFILE)) > 1:
        return False
    import difflib

    return difflib.SequenceMatcher(a=name, b=DEFAULT_PROFILE).ratio() > 0.85


def overridden(files: Sequence[SettingsFile], profile: str, settings: Settings) -> Iterator[str]:
    """Yield a warning for each restriction in these files that another setting undoes."""
    own = [file.profiles.get(profile, {}) for file in files]
    for key, merged in (("secrets", settings.profile.secrets), ("env", settings.profile.env)):
        if merged and any(keys.get(key) == {} for keys in own):
            yield printable(
                f"The empty `{key}` of the profile {profile} takes nothing away: tables are merged, so the sandbox "
                f"still has {', '.join(merged)}. To leave the default profile's out, set inherit = false."
            )
    inherited = [name for name in settings.profile.secrets if not any(name in keys.get("secrets", ()) for keys in own)]
    if inherited and not settings.profile.allow_net and any(keys.get("allow_net") == () for keys in own):
        yield printable(
            f"The profile {profile} has allow_net = [], but still reaches the hosts of the default profile's secrets "
            f"({', '.join(inherited)}). For no network at all, set inherit = false in it."
        )
    if settings.shared and settings.proxy:
        yield "network.proxy is not used: this sandbox's connections leave from the shared gateway."


def tightened(earlier: Settings, later: Settings) -> list[str]:
    """List the keys that are stricter in `later` and that a running sandbox cannot apply."""
    old = earlier.profile
    new = later.profile
    is_stricter = {
        **{key: getattr(old, key) != getattr(new, key) for key in ("engine", "runtime", "region")},
        "workspace": _WORKSPACE_ACCESS[new.workspace] < _WORKSPACE_ACCESS[old.workspace]
        or (old.workspace, new.workspace) == ("copy", "ro"),
        "workspace_root": (old.workspace_root, new.workspace_root) == ("project", "folder"),
        "outputs": _OUTPUT_FREEDOM[new.outputs] < _OUTPUT_FREEDOM[old.outputs],
        **{
            key: not set(getattr(old, key)) <= set(getattr(new, key))
            for key in ("mounts", "volumes", "caches", "unprotect", "pass_env", "env")
        },
        "keep": new.keep is False and old.keep is not False,
        **{key: _limit(later, key) < _limit(earlier, key) for key in LIMITS},
        "gpus": min(new.gpus.count, later.max_gpus) < min(old.gpus.count, earlier.max_gpus),
        "kernel_lifetime": (new.kernel_lifetime or math.inf) < (old.kernel_lifetime or math.inf),
        "require_enforced": not later.require_enforced <= earlier.require_enforced,
    }
    return [key for key, stricter in is_stricter.items() if stricter]


def _limit(settings: Settings, key: str) -> float:
    return min(getattr(settings.profile, key) or math.inf, settings.limit_ceilings.get(key, math.inf))
