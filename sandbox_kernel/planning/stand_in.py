"""Where no engine can run `host`, the image that `kernelspec add` built from the same Python takes its place."""

import os
from dataclasses import replace

from .. import engines
from ..api.images import FALLBACK_IMAGE_PREFIX, FallbackImage
from ..api.messages import Caller, Program
from ..api.paths import RuntimePaths, digest
from ..policy.regions import HOST_IMAGE
from ..policy.settings import Settings
from . import environment, interpreters


def find(settings: Settings, program: Program | None, caller: Caller, places: RuntimePaths) -> FallbackImage:
    """Its name outlasts an upgrade of the environment, and is this state folder's alone."""
    path = environment.python_of(program, caller)
    python = interpreters.describe(path, caller.home, caller.variables)
    tag = digest(str(places.state), os.path.realpath(python.prefix), os.path.basename(python.executable), length=12)
    return FallbackImage(name=FALLBACK_IMAGE_PREFIX + tag, python=path, is_needed=_is_needed(settings, caller))


def applied(settings: Settings, program: Program | None, caller: Caller, places: RuntimePaths) -> Settings:
    """Whether or not it has been built. The engine says what to do if it has not."""
    if not _is_needed(settings, caller):
        return settings
    return replace(settings, profile=replace(settings.profile, image=find(settings, program, caller, places).name))


def _is_needed(settings: Settings, caller: Caller) -> bool:
    profile = settings.profile
    return profile.image == HOST_IMAGE and not engines.runs_host(profile.engine, settings.region, caller.variables)
